"""Benchmarks. They run from a bare checkout: `python -m benchmarks.run`."""
