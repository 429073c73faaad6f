"""Training code that depends on the benchmarks, and is therefore outside the wheel."""
