"""The parts of benchmarks/kmeans.py: rows, contenders, and the processes that they run in."""
