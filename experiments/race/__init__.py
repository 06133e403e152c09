"""The parts of benchmark_kmeans.py: rows, contenders, and the processes that they run in."""
