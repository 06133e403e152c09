"""Each library at its best settings: every row, a start from random rows, and no early stop.

A contender takes the rows and returns `fit(iterations) -> centroids`. Imports happen before the
clock starts. On a GPU the rows are there already, and all that can start from the same ones do.
"""

import functools
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np

from .rows import Shape

Fit = Callable[[int], Any]


def start_of(x: Any, k: int) -> Any:
    return x[:: len(x) // k][:k]


def jfeat_function(x: Any, shape: Shape, **options: Any) -> Fit:
    import jax

    from jfeat import fit_kmeans

    key, init = jax.random.key(0), "rows" if isinstance(x, np.ndarray) else start_of(x, shape.k)
    options = {"objective": shape.objective, "init": init} | options
    fit = functools.partial(fit_kmeans, key, x, shape.k, **options)
    return lambda iterations: jax.block_until_ready(fit(iterations=iterations).centroids)


def jfeat_lloyd(x: np.ndarray, shape: Shape) -> Fit:
    """The pure function, on rows that are on the device already."""
    import jax

    from jfeat import kmeans

    key, rows = jax.random.key(0), jax.block_until_ready(jax.device_put(x))
    start = x[np.random.default_rng(0).choice(len(x), shape.k, replace=False)]
    lloyd = jax.jit(kmeans.lloyd, static_argnames=("objective", "iterations"))
    return lambda n: np.asarray(lloyd(key, start, rows, objective=shape.objective, iterations=n)[0])


def jfeat_assign(x: np.ndarray, shape: Shape) -> Fit:
    """Like its peer, this labels the rows once, with some of them as the centroids."""
    from jfeat import kmeans

    start = np.ascontiguousarray(start_of(x, shape.k))
    return lambda _: np.asarray(kmeans.assign(start, x, objective=shape.objective).labels)


def faiss_flat(x: np.ndarray, shape: Shape) -> Fit:
    import faiss

    index = faiss.IndexFlatIP(shape.d)
    index.add(start_of(x, shape.k))
    return lambda _: index.search(x, 1)[1][:, 0]


def jfeat_command(x: np.memmap, shape: Shape) -> Fit:
    """The whole command: start-up, fitting, and writing exact labels too."""

    def fit(iterations: int) -> np.ndarray:
        with tempfile.TemporaryDirectory() as out:
            options = (
                f"--k {shape.k} --objective {shape.objective} --iterations {iterations} --init rows"
            )
            command = [
                sys.executable,
                "-m",
                "jfeat",
                "kmeans",
                str(x.filename),
                "--out",
                out,
                *options.split(),
            ]
            subprocess.run(command, check=True, capture_output=True)
            return np.load(f"{out}/centroids.npy")

    return fit


def faiss_kmeans(x: np.ndarray, shape: Shape, kind: str) -> Fit:
    import faiss

    def fit(iterations: int) -> np.ndarray:
        options = {"spherical": shape.objective == "spherical", "min_points_per_centroid": 1}
        model = getattr(faiss, kind)(
            shape.d,
            shape.k,
            niter=iterations,
            max_points_per_centroid=shape.n // shape.k + 1,
            **options,
        )
        model.train(x)
        return model.centroids

    return fit


def superkmeans(x: np.ndarray, shape: Shape, **options: Any) -> Fit:
    from superkmeans import SuperKMeans

    options |= {"hierarchical": False, "sampling_fraction": 1.0, "early_termination": False}
    options |= {
        "max_points_per_cluster": shape.n // shape.k + 1,
        "angular": shape.objective == "spherical",
    }
    return lambda iterations: SuperKMeans(shape.k, shape.d, iters=iterations, **options).train(x)


def scikit_learn(x: np.ndarray, shape: Shape) -> Fit:
    from sklearn.cluster import KMeans

    options = {"init": "random", "n_init": 1, "tol": 0, "copy_x": False, "random_state": 0}
    return lambda iterations: (
        KMeans(shape.k, max_iter=iterations, **options).fit(x).cluster_centers_
    )


def _on_torch(x: np.ndarray, run: Callable[[Any, int], Any]) -> Fit:
    import torch

    rows = torch.from_dlpack(x)

    def fit(iterations: int) -> Any:
        centroids = run(rows, iterations)
        torch.cuda.synchronize()
        return centroids

    return fit


def flashlib(x: np.ndarray, shape: Shape, metric: str) -> Fit:
    from flashlib.primitives.kmeans import flash_kmeans

    k = shape.k
    return _on_torch(
        x,
        lambda x, n: flash_kmeans(
            x, k, max_iters=n, metric=metric, init_centroids=start_of(x, k)[None].contiguous()
        )[1],
    )


def flash_kmeans(x: np.ndarray, shape: Shape, metric: str) -> Fit:
    import flash_kmeans

    run, k = getattr(flash_kmeans, f"batch_kmeans_{metric}"), shape.k

    def fit(x: Any, n: int) -> Any:
        return run(x[None], k, max_iters=n, init_centroids=start_of(x, k)[None].contiguous())[1][0]

    return _on_torch(x, fit)


def fastkmeans(x: np.ndarray, shape: Shape) -> Fit:
    """Its inner function, since `train` would send the rows from the host in every iteration."""
    from fastkmeans.kmeans import _kmeans_torch_double_chunked as run

    options = {
        "tol": -1,
        "max_points_per_centroid": None,
        "use_triton": True,
        "chunk_size_data": 2**19,
    }
    return _on_torch(
        x, lambda x, n: run(x, x.square().sum(1), shape.k, x.device, max_iters=n, **options)[0]
    )


P = functools.partial
CPU: dict[str, Callable[[Any, Shape], Fit]] = {
    "jfeat": jfeat_function,
    "jfeat default": P(jfeat_function, init="kmeans++"),
    "jfeat lloyd": jfeat_lloyd,
    "jfeat command": jfeat_command,
    "superkmeans": superkmeans,
    "superkmeans sq8": P(superkmeans, quantizer="sq8", full_precision_final_centroids=True),
    "faiss Kmeans": P(faiss_kmeans, kind="Kmeans"),
    "faiss SuperKmeans": P(faiss_kmeans, kind="SuperKmeans"),
    "scikit-learn": scikit_learn,
}
ASSIGN = {"jfeat assign": jfeat_assign, "faiss flat index": faiss_flat}
GPU: dict[str, Callable[[Any, Shape], Fit]] = {
    "jfeat": jfeat_function,
    "flashlib Euclidean": P(flashlib, metric="euclidean"),
    "flashlib cosine": P(flashlib, metric="cosine"),
    "flash-kmeans Euclidean": P(flash_kmeans, metric="Euclid"),
    "flash-kmeans cosine": P(flash_kmeans, metric="Cosine"),
    "jfeat portable": P(jfeat_function, kernel="portable"),
    "fastkmeans": fastkmeans,
}
