"""Rows to race on, and the one judge of everyone's centroids."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:  # the peers' processes should not load JAX
    from jfeat.kmeans import Objective


class Shape(NamedTuple):
    kind: str  # "patches", "features" or "pixels" come from a corpus; "blobs" from a seed
    n: int
    d: int
    k: int
    objective: "Objective" = "spherical"
    iterations: int = 10

    def __str__(self) -> str:
        return f"{self.kind} {self.n:,} x {self.d:,}, k = {self.k:,}, {self.objective}"


def _blobs(shape: Shape) -> Iterator[np.ndarray]:
    """Overlapping clusters whose spectrum decays gently."""
    import jax

    centres = jax.random.normal(jax.random.key(0), (min(2 * shape.k, 4096), shape.d))
    scale = (1 + np.arange(shape.d, dtype=np.float32)[None]) ** -0.25

    @jax.jit
    def batch(key: jax.Array, centres: jax.Array) -> Any:
        which, noise = jax.random.split(key)
        size = max(2**22 // shape.d, 1)
        return scale * (
            jax.random.choice(which, centres, (size,)) + jax.random.normal(noise, (size, shape.d))
        )

    for index in range(shape.n):
        yield np.asarray(batch(jax.random.key(index + 1), centres))


@functools.cache
def _first_layer(corpus: tuple[str, ...]) -> tuple[Any, Any]:
    import jax

    import jfeat

    crops = jfeat.Crops(corpus)
    return crops, jfeat.fit_layer(jax.random.key(0), crops, jfeat.LayerConfig())


def _from_corpus(shape: Shape, corpus: tuple[str, ...]) -> Iterator[np.ndarray]:
    import jfeat
    from jfeat.training import features, layers

    if shape.kind == "pixels":  # the middle of each crop, as it is
        top = (32 - shape.d // 32) // 2
        for batch, _ in jfeat.Crops(corpus).stream(2 * shape.n):
            x = batch[:, top : top + shape.d // 32].reshape(len(batch), -1).astype(np.float32)
            yield x[x.std(axis=1) > 0]
        return
    below, config = jfeat.Network(), jfeat.LayerConfig()
    if shape.kind == "patches":
        crops = jfeat.Crops(corpus)
    else:
        crops, first = _first_layer(corpus)
        below, config = (
            below.stack(first),
            jfeat.LayerConfig(size=4, power=0.5, norm_eps=0.01, whiten_eps=1.0, components=shape.d),
        )
    whitener = layers.fit_whitener(crops, below, config)
    rows = features.Features(crops, below, layers.field_of(config), 2 * shape.n, whitener)
    for index in range(rows.batches):
        x, weights = (np.asarray(a) for a in rows.batch(index))
        yield x[weights > 0]


def write(shape: Shape, corpus: Sequence[str], path: Path, dtype: str) -> None:
    """Shuffled rows; of length 1 for the spherical objective, which the peers need."""
    import jax

    from jfeat.kmeans.matching import canonical

    out = np.lib.format.open_memmap(path, "w+", dtype, (shape.n, shape.d))
    ready = jax.jit(
        lambda x: canonical(
            x, "spherical" if shape.objective == "spherical" else "euclidean"
        ).astype(dtype)
    )
    order, done, size = np.random.default_rng(0).permutation(shape.n), 0, 0
    for x in _blobs(shape) if shape.kind == "blobs" else _from_corpus(shape, tuple(corpus)):
        count, size = min(len(x), shape.n - done), max(size, 1 << (len(x) - 1).bit_length())
        out[order[done : done + count]] = np.asarray(ready(np.resize(x, (size, shape.d))))[:count]
        if (done := done + count) == shape.n:
            return
    raise ValueError(f"the corpus gave only {done} usable rows")


def judge(shape: Shape, rows: Path, centroids: Path) -> float:
    """The mean score of up to 262,144 rows under exact assignment."""
    from jfeat import kmeans

    x = np.load(rows, mmap_mode="r")[: min(2**18, max(2**46 // (shape.k * shape.d * 16), 1024))]
    return float(
        np.asarray(
            kmeans.assign(np.load(centroids), x, objective=shape.objective).scores, np.float64
        ).mean()
    )


def matrix_rates() -> dict[str, float]:
    """The best rate, in operations a second, that JAX reaches on a plain product of each type."""
    import timeit

    import jax

    from jfeat.kernels.portable import product

    rates = {}
    cpu = jax.default_backend() == "cpu"
    shapes = [(4096, 2048, 256), (4096, 2048, 1024), (2048, 4096, 2048)] if cpu else [(8192,) * 3]
    for dtype in ("float32", "bfloat16", "int8"):
        found = []
        for m, d, k in shapes:
            a, b = (
                (30 * jax.random.normal(jax.random.key(0), s)).astype(dtype)
                for s in ((m, d), (k, d))
            )
            run = jax.jit(product)
            seconds = timeit.repeat(lambda: run(a, b).block_until_ready(), number=1, repeat=10)  # noqa: B023
            found.append(2 * m * d * k / min(seconds))
        rates[dtype] = max(found)
    return rates
