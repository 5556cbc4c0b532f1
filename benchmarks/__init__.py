"""Benchmarks. Each is a module to run from the checkout, as `python -m benchmarks.NAME`."""
