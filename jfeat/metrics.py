"""How well each cell, taken alone, detects a class."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jfeat.arrays import map_tiles, varying_like
from jfeat.errors import require


class Curve(NamedTuple):
    """A point for each row, from the highest threshold down. Tied rows repeat one point."""

    precision: Array  # [n, cells]
    recall: Array  # [n, cells]
    thresholds: Array  # [n, cells]


def _at_least(xp: Any, ascending: Any, thresholds: Any) -> Any:
    return (len(ascending) - xp.searchsorted(ascending, thresholds)).astype(xp.float32)


def _precision(xp: Any, everything: Any, positives: Any, thresholds: Any) -> Any:
    """For one cell, from ascending responses. `xp` is NumPy or its JAX counterpart."""
    return _at_least(xp, positives, thresholds) / _at_least(xp, everything, thresholds)


def _ascending(scores: Array, labels: Array) -> tuple[Array, Array]:
    """All responses, and the positives' behind one -inf for each negative."""
    return jnp.sort(scores), jnp.sort(jnp.where(labels, scores, -jnp.inf))


def _on_device(scores: Array, labels: Array) -> Array:
    everything, positives = _ascending(scores, labels)
    real = jnp.arange(len(labels)) >= jnp.sum(~labels)
    return _precision(jnp, everything, positives, positives).mean(where=real)


def _on_host(cells: Any, labels: Any) -> np.ndarray:
    labels, out = np.asarray(labels), np.full(len(cells), np.nan, np.float32)
    for i, scores in enumerate(np.asarray(cells) if labels.any() else ()):
        positives = np.sort(scores[labels])
        out[i] = _precision(np, np.sort(scores), positives, positives).mean()
    return out


def _checked(responses: Any, labels: Any) -> tuple[Array, Array]:
    require(
        np.ndim(responses) == 2 and np.shape(labels) == np.shape(responses)[:1],
        "responses must be [n, cells] and labels [n]; "
        f"got {np.shape(responses)} and {np.shape(labels)}",
    )
    if not isinstance(labels, jax.core.Tracer):
        require(np.any(np.asarray(labels) > 0), "there are no positives; label at least one row 1")
    # The lowest finite value, since -inf stands for a negative above.
    responses = jnp.maximum(jnp.asarray(responses, jnp.float32), jnp.finfo(jnp.float32).min)
    return responses, jnp.asarray(labels) > 0


@jax.jit
def _average_precision(responses: Array, labels: Array) -> Array:
    def in_tile(cells: Array) -> Array:
        def with_numpy() -> Array:  # whose sort is 15 to 60 times as fast as XLA's on a CPU
            shape = jax.ShapeDtypeStruct((len(cells),), jnp.float32)
            found = jax.pure_callback(_on_host, shape, cells, labels, vmap_method="sequential")
            return varying_like(found, cells, labels)

        with_xla = functools.partial(jax.vmap(_on_device, (0, None)), cells, labels)
        found = lax.platform_dependent(cpu=with_numpy, default=with_xla)
        return jnp.where(jnp.isnan(cells).any(axis=1), jnp.nan, found)

    return map_tiles(in_tile, responses.T, max(2**22 // len(labels), 1))


def average_precision(responses: Any, labels: Any) -> Array:
    """The area under each cell's precision-recall curve: [n, cells], [n] -> [cells].

    Rows that tie share one threshold, as in scikit-learn, so row order never matters. Labels
    with no positive are an error; under a JAX transformation the result is NaN instead.

    >>> round(average_precision([[3], [2], [2], [1]], [0, 1, 0, 1]).item(), 3)
    0.417
    """
    return _average_precision(*_checked(responses, labels))


@jax.jit
def _curves(responses: Array, labels: Array) -> Curve:
    def of_cell(scores: Array) -> Curve:
        everything, positives = _ascending(scores, labels)
        thresholds = everything[::-1]
        recall = _at_least(jnp, positives, thresholds) / labels.sum(dtype=jnp.float32)
        return Curve(_precision(jnp, everything, positives, thresholds), recall, thresholds)

    curves = map_tiles(jax.vmap(of_cell), responses.T, max(2**22 // len(labels), 1))
    return jax.tree.map(jnp.transpose, curves)


def precision_recall(responses: Any, labels: Any) -> Curve:
    """Each cell's precision-recall curve, for responses [n, cells] and labels [n]."""
    return _curves(*_checked(responses, labels))
