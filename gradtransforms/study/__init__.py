"""A table of runs, and the operations that a sampler applies to it."""
