"""Leading directions: narrow stand-ins for points whose variance lies mostly in a few of them.

A stand-in is a point's coordinates along those directions, then the length of its tail, which is
all the rest. Two stand-ins are never further apart than their points, so a search among them gives
lower bounds that hold for every row. A sample decides only whether they are tight enough to pay.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jfeat.arrays import matmul
from jfeat.kmeans.objectives import ORIGIN_SAMPLE

SAMPLE = 4096  # rows that play the centroids, at most
PROBES = 128  # further rows, which are searched among those
SETTLED = 0.75  # the share of the probes that stand-ins must leave in no doubt


class Frame(NamedTuple):
    """Where points are measured from, and along what. Bounds hold in any frame."""

    origin: Any  # [d]
    basis: Any = None  # [d, width - 1], orthonormal


def sample_size(k: int, d: int) -> int:
    return max(min(k, SAMPLE), 2 * d) + PROBES


def stand_ins(points: Any, basis: Any, xp: Any = jnp) -> Any:
    """[n, width] for points [n, d], which are about the origin."""
    along = matmul(points, basis) if xp is jnp else points @ basis
    tails = xp.sum(points * points, axis=1) - xp.sum(along * along, axis=1)
    return xp.concatenate([along, xp.sqrt(xp.maximum(tails, 0))[:, None]], axis=1)


def widened(upper: Array, tails: Array, others: Array) -> Array:
    """At least the distance between points whose stand-ins are within `upper`."""
    return jnp.sqrt(upper * upper + 4 * tails * others)  # the tails may be opposite


def _squares(a: Any, b: Any) -> Any:
    return (a * a).sum(axis=1)[:, None] + (b * b).sum(axis=1)[None] - 2 * a @ b.T


def dimensions(points: np.ndarray) -> float:
    """How many directions points spread over, in effect: 1 / the mean squared cosine of two."""
    centred = points - np.median(points, axis=0)
    units = centred / np.maximum(np.linalg.norm(centred, axis=1, keepdims=True), 1e-18)
    return 1 / np.square((units @ units.T)[np.triu_indices(len(units), 1)]).mean()


def find(xp: Any, sample: Any, k: int, width: int, shortlist: int) -> tuple[Frame, Any]:
    """The frame of some canonical rows, and whether it pays in a search among `k` of them.

    `xp` is JAX's NumPy, or NumPy itself, which spares a host the compiling.
    """
    sample = sample[np.random.default_rng(0).permutation(len(sample))]
    # Outliers have no more say than other rows. The origin's own tail lengthens all the others,
    # so it takes one of Weiszfeld's steps towards the geometric median.
    origin, some = xp.median(sample[:ORIGIN_SAMPLE], axis=0), sample[PROBES : PROBES + 8 * width]
    weights = 1 / xp.maximum(xp.linalg.norm(some - origin[None], axis=1, keepdims=True), 1e-18)
    origin = xp.sum(weights / weights.sum() * some, axis=0)
    some, (probes, others) = (
        (some - origin[None]) * weights,
        xp.split(sample[: PROBES + k] - origin[None], [PROBES]),
    )
    basis = xp.linalg.qr(some.T @ (some @ some[: width - 1].T))[0]  # one power iteration
    # A cosine transform shares the variance out among the coordinates, which suits int8.
    half = np.arange(width - 1) + 0.5
    turn = np.cos(np.pi * np.outer(half, half) / len(half)) * (2 / len(half)) ** 0.5
    basis = basis @ turn.astype(np.float32)
    lower = _squares(stand_ins(probes, basis, xp), stand_ins(others, basis, xp))
    ruled_out = xp.sum(lower > _squares(probes, others).min(axis=1, keepdims=True), axis=1)
    return Frame(origin, basis), xp.mean(ruled_out >= len(others) - shortlist) >= SETTLED
