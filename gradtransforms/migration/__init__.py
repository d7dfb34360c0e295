"""Loads the states and pickles of optax and of earlier releases."""

from gradtransforms.migration import pickle_migration  # noqa: F401
