"""A file for each family of optimizers, holding its mathematics."""
