"""Training and validation data, and how each step gets its batch."""
