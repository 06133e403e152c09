"""The three objectives, expressed on the one search kernel."""

import dataclasses
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
from jax import Array, lax

from jfeat import kernels
from jfeat.arrays import (
    axis_size,
    inverse_norm,
    map_tiles,
    own_rows,
    power_of_two,
    round_up,
    take_rows,
    unit,
)
from jfeat.devices import on_cpu, tile_values
from jfeat.errors import require
from jfeat.kernels import portable

Objective = Literal["gain-shape", "spherical", "euclidean"]

ORIGIN_SAMPLE = 15  # centroids whose median is the origin


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Dictionary:
    """Centroids made ready to meet any number of batches."""

    origin: Array | None  # [d], taken off rows and centroids before they are rounded
    basis: Array | None  # [d, m], on which they are then projected
    book: kernels.Codebook
    objective: Objective = dataclasses.field(metadata={"static": True})
    columns: int | None = dataclasses.field(metadata={"static": True})  # all but these are ignored


class Explained(NamedTuple):
    """How well each row's centroid fits it."""

    score: Array  # [n]
    loss: Array  # [n]
    gain: Array  # [n]: the row counts this many times in its centroid's sum; 0 if it has no say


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


def _origin(centroids: Array, model_axis: str | None) -> Array:
    """A point amid the data. A median ignores outliers, and keeps whole numbers whole."""
    k = len(centroids) * axis_size(model_axis)
    sample = take_rows(centroids, jnp.arange(min(k, ORIGIN_SAMPLE)), model_axis)
    below = jnp.sum(sample[None] <= sample[:, None], axis=1)
    return jnp.where(2 * below >= len(sample), sample, jnp.inf).min(axis=0)


class Frame(NamedTuple):
    """Centroids as a search compares them."""

    points: Array  # [k, d]
    origin: Array | None  # [d], taken off them; then the nearest is best, else the largest dot
    handicap: Array | float  # added to squared distances


def frame(
    centroids: Array,
    objective: Objective,
    centre: bool = True,
    origin: Array | None = None,
    model_axis: str | None = None,
) -> Frame:
    """On the unit sphere the nearest centroid has the largest cosine. So a spherical search can
    move its origin into the data just as a Euclidean one does, and resolve a narrow cone."""
    if objective == "gain-shape" or (objective == "spherical" and not centre):
        return Frame(centroids, None, 0.0)
    origin = _origin(centroids, model_axis) if origin is None else origin
    if objective == "euclidean":
        return Frame(centroids - origin[None], origin, 0.0)
    origin = jnp.where(jnp.sum(jnp.square(origin)) > 0.25, origin, 0)
    zero = jnp.all(centroids == 0, axis=1)  # such a centroid has the cosine 0
    return Frame(centroids - origin[None], origin, zero.astype(jnp.float32))


def prepare(
    centroids: Array,
    *,
    objective: Objective,
    precision: kernels.Precision = "float32",
    kernel: kernels.Kernel | None = None,
    centre: bool = True,
    origin: Array | None = None,
    basis: Array | None = None,
    columns: int | None = None,
    model_axis: str | None = None,
) -> Dictionary:
    """Get canonical centroids [k, d] ready for `label`.

    `centre=False` gives a cheaper spherical search, for rows that surround zero. Otherwise it
    works from an `origin` [d], by default one amid the centroids. With an orthonormal `basis`
    [d, m], or a number of first `columns`, it looks only along those.
    """
    check_objective(objective)
    points, origin, handicap = frame(centroids, objective, centre, origin, model_axis)
    metric: kernels.Metric = "absolute" if objective == "gain-shape" else "dot"
    book = kernels.prepare(
        _along(basis, points[:, :columns]),
        metric=metric if origin is None else "distance",
        precision=precision,
        kernel=kernel,
        handicap=handicap,
        model_axis=model_axis,
    )
    return Dictionary(origin, basis, book, objective, columns)


def _along(basis: Array | None, x: Array) -> Array:
    if basis is None:
        return x
    x, basis = x.astype(jnp.bfloat16), basis.astype(jnp.bfloat16)
    return jnp.matmul(x, basis, precision=lax.Precision.DEFAULT, preferred_element_type=jnp.float32)


def view(dictionary: Dictionary, x: Array) -> Array:
    """Rows as the search compares them. No centroid enters, so a given origin fixes the result."""
    x, origin = x.astype(jnp.float32), dictionary.origin
    points = x if origin is None else canonical(x, dictionary.objective) - origin[None]
    return _along(dictionary.basis, points[:, : dictionary.columns])


def label(dictionary: Dictionary, x: Array, model_axis: str | None = None) -> Array:
    """Each row's best centroid [n], at the dictionary's precision."""

    def in_tile(x: Array) -> Array:
        found = kernels.search(dictionary.book, view(dictionary, x), model_axis=model_axis)
        if dictionary.origin is None or dictionary.objective == "euclidean":
            return found.labels[:, 0]
        blank = inverse_norm(x.astype(jnp.float32)) == 0  # such a row ties everywhere
        return jnp.where(blank, 0, found.labels[:, 0])

    return map_tiles(in_tile, x, tile_rows(dictionary.book.k, x.shape[1]))


def explain_own(
    centroids: Array, x: Array, labels: Array, objective: Objective, model_axis: str | None = None
) -> Explained:
    """`explain` by labels [n]. A row whose centroid is on another model shard gets zeros."""
    at, mine = own_rows(centroids, labels, model_axis)
    fit = explain(x, centroids[at], objective)
    return fit if model_axis is None else Explained(*(jnp.where(mine, a, 0) for a in fit))


def explain(x: Array, chosen: Array, objective: Objective) -> Explained:
    """Compare rows with one centroid each, in float32."""
    x = x.astype(jnp.float32)
    if objective == "gain-shape":
        gain = jnp.sum(x * chosen, axis=-1)
        loss = jnp.sum(jnp.square(x - gain[..., None] * chosen), axis=-1)
        return Explained(jnp.abs(gain), loss, gain)
    if objective == "euclidean":
        loss = jnp.sum(jnp.square(x - chosen), axis=-1)
        return Explained(-loss, loss, jnp.ones_like(loss))
    gain = inverse_norm(x)
    rows = x * gain[..., None]
    loss = jnp.where(gain == 0, 0, 0.5 * jnp.sum(jnp.square(rows - chosen), axis=-1))
    return Explained(jnp.sum(rows * chosen, axis=-1), loss, gain)


def batch_rows(d: int) -> int:
    """Rows that are worth a call of their own, and that an accelerator has room to work on."""
    if on_cpu():
        return power_of_two(min(max(2**21 // (d + 1), 1024), 2**18))
    return round_up(min(tile_values() // d, 2**24), 16)


def tile_rows(k: int, d: int) -> int:
    """Rows to take through all steps at once: on a CPU, just what the search takes."""
    return portable.tile_rows(k, d) if on_cpu() and k <= portable.BLOCK else batch_rows(d)
