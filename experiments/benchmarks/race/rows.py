"""Rows to race on, and the one judge of everyone's centroids."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:  # the peers' processes should not load JAX
    from jfeat.kmeans import Objective


class Shape(NamedTuple):
    kind: str  # "patches", "features" or "pixels" from a corpus; an .npy file; or one of SEEDED
    n: int
    d: int
    k: int
    objective: "Objective" = "spherical"
    iterations: int = 10

    @property
    def operations(self) -> int:
        """Of a dense search in every iteration."""
        return 2 * self.n * self.d * self.k * self.iterations

    def __str__(self) -> str:
        kind = Path(self.kind).stem
        return f"{kind} {self.n:,} x {self.d:,}, k = {self.k:,}, {self.objective}"


Batches = Iterator[tuple[Any, Any]]  # rows, and a positive number for each that is to be kept


SEEDED = ("blobs", "tight blobs", "few clusters", "huge columns", "steep spectrum")


def _seeded(shape: Shape) -> Batches:
    """Blobs are 2k clusters that overlap, or k tight ones, whose spectrum decays gently."""
    import jax

    column = np.arange(shape.d, dtype=np.float32)[None]
    count, apart, spread, scale = {
        "blobs": (2 * shape.k, 1, 1, (1 + column) ** -0.25),
        "tight blobs": (shape.k, 1, 0.2, (1 + column) ** -0.25),
        "few clusters": (30, 3, 1, np.ones_like(column)),
        "huge columns": (1, 0, 1, np.where(column < 3, 100, 1)),
        "steep spectrum": (1, 0, 1, 1 / (1 + column)),
    }[shape.kind]
    centres = apart * jax.random.normal(jax.random.key(0), (min(count, 4096), shape.d))

    @jax.jit
    def batch(key: jax.Array, centres: jax.Array) -> Any:
        which, noise = jax.random.split(key)
        size = max(2**22 // shape.d, 1)
        return scale * (
            jax.random.choice(which, centres, (size,))
            + spread * jax.random.normal(noise, (size, shape.d))
        )

    for index in range(shape.n):
        x = batch(jax.random.key(index + 1), centres)
        yield x, np.ones(len(x))


@functools.cache
def _first_layer(corpus: tuple[str, ...]) -> tuple[Any, Any]:
    import jax

    import jfeat

    crops = jfeat.Crops(corpus)
    return crops, jfeat.fit_layer(jax.random.key(0), crops, jfeat.LayerConfig())


def _from_corpus(shape: Shape, corpus: tuple[str, ...]) -> Batches:
    import jfeat
    from jfeat.training import features, layers

    if shape.kind == "pixels":  # the middle of each crop, as it is
        top = (32 - shape.d // 32) // 2
        for batch, _ in jfeat.Crops(corpus).stream(2 * shape.n):
            x = batch[:, top : top + shape.d // 32].reshape(len(batch), -1).astype(np.float32)
            yield x, x.std(axis=1)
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
    yield from map(rows.batch, range(rows.batches))


def _batches(shape: Shape, corpus: tuple[str, ...]) -> Batches:
    if shape.kind.endswith(".npy"):
        return iter([(np.load(shape.kind)[: shape.n], np.ones(shape.n))])
    return _seeded(shape) if shape.kind in SEEDED else _from_corpus(shape, corpus)


def make(shape: Shape, corpus: Sequence[str], dtype: str) -> Any:
    """Rows on the device; of length 1 for the spherical objective, which the peers need."""
    import jax
    import jax.numpy as jnp

    from jfeat.kmeans.objectives import canonical

    @functools.partial(jax.jit, donate_argnums=0)
    def append(out: jax.Array, done: Any, x: jax.Array, kept: jax.Array) -> Any:
        x = canonical(x, "spherical" if shape.objective == "spherical" else "euclidean")
        places = done + jnp.cumsum(kept > 0)
        at = jnp.where(kept > 0, places - 1, shape.n)
        return out.at[at].set(x.astype(dtype), mode="drop"), places[-1]

    out, done = jnp.zeros((shape.n, shape.d), dtype), 0
    for batch in _batches(shape, tuple(corpus)):
        out, done = append(out, int(done), *batch)
        if done >= shape.n:
            return out
    raise ValueError(f"the corpus gave only {done} usable rows")


def judge(shape: Shape, x: Any, centroids: Any) -> float:
    """The mean score of up to 262,144 evenly spaced rows under exact assignment."""
    from jfeat import kmeans

    count = min(2**18, max(2**42 // (shape.k * shape.d), 1024))
    found = kmeans.assign(centroids, x[:: max(shape.n // count, 1)], objective=shape.objective)
    return float(np.asarray(found.scores, np.float64).mean())


def survey() -> Iterator[dict[str, Any]]:
    import jax

    yield {"device": jax.devices()[0].device_kind, "rates": matrix_rates()}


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
