"""Kernels and models whose right answer is known, which the tests and the benchmarks share."""
