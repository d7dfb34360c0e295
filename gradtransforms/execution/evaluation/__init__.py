"""Computes a model's metrics on the whole validation set."""
