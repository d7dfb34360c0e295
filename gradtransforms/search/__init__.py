"""Samplers, which choose the trials to train and how far."""
