"""The three objectives as one geometry: a row's best centroid is its nearest.

Under "euclidean" rows stay as they are. Under "spherical" they are scaled to length 1, and under
"gain-shape" a centroid also stands for its opposite. Each of these distances obeys the triangle
inequality, which is all that the bounds need.
"""

from typing import Any, Literal, get_args

import jax.numpy as jnp
from jax import Array, lax

from jfeat.arrays import LARGEST, inverse_norm, reduced, unit
from jfeat.devices import on_cpu
from jfeat.errors import require

Objective = Literal["gain-shape", "spherical", "euclidean"]

ORIGIN_SAMPLE = 31  # points whose median is the origin


def check_objective(objective: str) -> None:
    choices = get_args(Objective)
    require(objective in choices, f"objective is {objective!r}; choose from {', '.join(choices)}")


def check_shapes(centroids: Any, x: Any) -> None:
    require(
        centroids.ndim == x.ndim == 2 and centroids.shape[1] == x.shape[1] and centroids.size,
        f"centroids must be [k, d] and rows [n, d]; got {centroids.shape} and {x.shape}",
    )


def canonical(x: Array, objective: Objective) -> Array:
    """Rows as the centroids that would fit them best."""
    x = jnp.asarray(x, jnp.float32)
    return x if objective == "euclidean" else unit(x)


def origin_amid(sample: Array, objective: Objective) -> Array:
    """Where to measure canonical points from, so that rounding keeps what tells them apart.

    It changes the cost of a search and never its result. A median ignores outliers.
    """
    if objective == "gain-shape":
        return jnp.zeros_like(sample[0])
    below = jnp.sum(sample[None] <= sample[:, None], axis=1)
    median = jnp.where(2 * below >= len(sample), sample, jnp.inf).min(axis=0)
    return jnp.where(jnp.abs(median) <= LARGEST, median, 0)  # rows of weight 0 may hold anything


def _squares(differences: Array) -> Array:
    # For a tile in a CPU's cache, this gathers and subtracts rows in one step, at twice the speed.
    if on_cpu() and differences.size <= 2**19:
        differences = lax.optimization_barrier(differences)
    return reduced(jnp.sum, jnp.square(differences))


def squared_distances(x: Array, centroids: Array, objective: Objective) -> Array:
    """From plain differences, over the last axis of canonical points."""
    squares = _squares(x - centroids)
    if objective != "gain-shape":
        return squares
    return jnp.minimum(squares, _squares(x + centroids))


def scores(x: Array, chosen: Array, objective: Objective) -> Array:
    """The score of rows as they were given, each with one canonical centroid."""
    x = x.astype(jnp.float32)
    if objective == "euclidean":
        return -squared_distances(x, chosen, objective)
    if objective == "gain-shape":
        return jnp.abs(jnp.sum(x * chosen, axis=-1))
    return jnp.sum(x * inverse_norm(x)[..., None] * chosen, axis=-1)


def losses(x: Array, chosen: Array, objective: Objective) -> Array:
    """What one canonical centroid each leaves unexplained of rows, which are canonical too
    except under gain-shape."""
    if objective == "gain-shape":
        chosen = jnp.sum(x * chosen, axis=-1, keepdims=True) * chosen
    squares = _squares(x - chosen)
    return squares / 2 if objective == "spherical" else squares


def loss_at(distances: Array, gain: Array | None, objective: Objective) -> Array:
    """What rows leave unexplained at these distances, if `gain` made them canonical."""
    squares = distances * distances
    if objective != "gain-shape" or gain is None:
        return squares / 2 if objective == "spherical" else squares
    squares = jnp.minimum(squares, 2)
    return squares * (1 - squares / 4) / (gain * gain)
