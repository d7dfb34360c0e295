"""Side-by-side measurements against peers. Run them with `python -m benchmarks`."""
