"""Reads and writes a study's state."""
