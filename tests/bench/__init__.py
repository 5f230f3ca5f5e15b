"""The benchmark. Run it with `python -m tests.bench`; docs/benchmark.md has the method."""
