"""Infers the layout of each leaf of a model from its path, its module and nearby shapes."""
