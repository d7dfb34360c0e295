"""Tests and benchmarks for a machine with one GPU: `python -m benchmarks.gpu`."""
