"""Trains batches of runs on devices. It knows nothing of scores, pruning or files."""
