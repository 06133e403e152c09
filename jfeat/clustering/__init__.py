"""`fit_kmeans` and its command: feeding rows of any size to `jfeat.kmeans`."""
