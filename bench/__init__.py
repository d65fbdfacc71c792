"""Benchmarks: ``python -m bench`` measures, and ``python -m bench.report`` puts the results in the docs."""
