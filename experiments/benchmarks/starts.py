"""The default start against scikit-learn's: inertia after ten passes, and what small calls and
the start cost.

python experiments/benchmarks/starts.py [NPY...] [--seeds 5]
"""

import argparse
import functools
import timeit
from typing import Any

import jax
import numpy as np
import sklearn.cluster
import sklearn.datasets

import jfeat
from jfeat.clustering import starts
from jfeat.data.rows import rows_of


def problems(files: list[str]) -> dict[str, tuple[Any, int]]:
    rng = np.random.default_rng(0)
    return {
        "digits": (sklearn.datasets.load_digits().data, 10),
        "separate clusters": (
            sklearn.datasets.make_blobs(50_000, 32, centers=100, random_state=0)[0],
            100,
        ),
        "heavy tails": (rng.standard_t(2, (300_000, 8)), 100),
    } | {file: (np.load(file, mmap_mode="r")[:30_000], 300) for file in files}


def inertia(centroids: Any, x: np.ndarray) -> float:
    found = jfeat.kmeans.assign(np.asarray(centroids), x, objective="euclidean")
    return -np.asarray(found.scores, np.float64).sum()


def small_calls() -> None:
    x = np.random.default_rng(0).standard_normal((1000, 64), np.float32)

    def call() -> None:
        fit = jfeat.fit_kmeans(jax.random.key(0), x, 10, objective="euclidean")
        np.asarray(jfeat.kmeans.assign(fit.centroids, x, objective="euclidean").labels)

    first, *later = timeit.repeat(call, number=1, repeat=21)
    print(f"a small fit and assign: {first:.1f} s at first, then {1e3 * np.median(later):.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*")
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args()
    small_calls()
    for name, (x, k) in problems(args.files).items():
        x, found = np.array(x, np.float32), []
        for seed in range(args.seeds * (20 if len(x) < 10_000 else 1)):  # few rows, much chance
            ours = jfeat.fit_kmeans(jax.random.key(seed), x, k, objective="euclidean")
            peer = sklearn.cluster.KMeans(k, n_init=1, max_iter=10, tol=0, random_state=seed).fit(x)
            found.append([inertia(ours.centroids, x), inertia(peer.cluster_centers_, x)])
        ours, theirs = np.median(found, axis=0)
        print(f"{name}, {x.shape}, k = {k}: {ours / theirs - 1:+.2%} inertia", flush=True)
    for file in args.files:
        x, key, k = np.load(file), jax.random.key(0), 3000
        begin = functools.partial(starts.seed, key, rows_of(x, None, jfeat.make_mesh()), k)
        start = np.asarray(begin("spherical", "kmeans++"))
        fit = functools.partial(jfeat.fit_kmeans, key, x, k, objective="spherical", init=start)
        passes = timeit.repeat(fit, number=1, repeat=2)[1]
        seconds = timeit.timeit(lambda: np.asarray(begin("spherical", "kmeans++")), number=1)  # noqa: B023
        print(f"{file}, k = {k}: the start takes {seconds:.2f} s, and ten passes {passes:.2f} s")


if __name__ == "__main__":
    main()
