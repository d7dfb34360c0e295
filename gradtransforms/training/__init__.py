"""What one run computes: algorithms as pure functions of arrays."""
