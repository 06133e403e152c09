"""Timings of jfeat, and races against its peers. docs/benchmarks.md has the results."""
