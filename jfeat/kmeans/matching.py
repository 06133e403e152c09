"""The three objectives, expressed on the one search kernel."""

import dataclasses
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
from jax import Array, lax

from jfeat import kernels
from jfeat.arrays import inverse_norm, psum, round_up, unit
from jfeat.devices import on_cpu, tile_values
from jfeat.errors import require

Objective = Literal["gain-shape", "spherical", "euclidean"]

ORIGIN_SAMPLE = 15  # centroids whose median is the origin


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Dictionary:
    """Centroids made ready to meet any number of batches."""

    centroids: Array  # [k, d] float32, of length 1 unless the objective is Euclidean
    origin: Array | None  # [d], taken off rows and centroids before they are rounded
    book: kernels.Codebook
    objective: Objective = dataclasses.field(metadata={"static": True})

    @property
    def wide(self) -> bool:
        """Whether this is a spherical search that trusts its rows to surround the origin."""
        return self.objective == "spherical" and self.origin is None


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


def own_rows(centroids: Array, labels: Array, model_axis: str | None) -> tuple[Array, Array]:
    """Labels as indices into this shard's centroids, and whether they fall in it."""
    if model_axis is not None:
        labels = labels - lax.axis_index(model_axis) * len(centroids)
    return jnp.clip(labels, 0, len(centroids) - 1), (labels >= 0) & (labels < len(centroids))


def _origin(centroids: Array, model_axis: str | None) -> Array:
    """A point amid the data. A median ignores outliers, and keeps whole numbers whole."""
    k = len(centroids) * (1 if model_axis is None else lax.axis_size(model_axis))
    at, mine = own_rows(centroids, jnp.arange(min(k, ORIGIN_SAMPLE)), model_axis)
    sample = psum(jnp.where(mine[:, None], centroids[at], 0), model_axis)
    below = jnp.sum(sample[None] <= sample[:, None], axis=1)
    return jnp.where(2 * below >= len(sample), sample, jnp.inf).min(axis=0)


def prepare(
    centroids: Array,
    *,
    objective: Objective,
    precision: kernels.Precision = "float32",
    kernel: kernels.Kernel | None = None,
    centre: bool = True,
    model_axis: str | None = None,
) -> Dictionary:
    """Get centroids [k, d] ready for `match`.

    On the unit sphere the nearest centroid has the largest cosine, so a spherical search can
    move its origin into the data just as a Euclidean one does, and resolve a narrow cone.
    `centre=False` skips that, for a cheaper kernel on rows that surround the origin.
    """
    check_objective(objective)
    centroids = canonical(centroids, objective)
    metric: kernels.Metric = "absolute" if objective == "gain-shape" else "dot"
    origin, points = None, centroids
    handicap: Array | float = 0.0
    if objective == "euclidean" or (objective == "spherical" and centre):
        metric, origin = "distance", _origin(centroids, model_axis)
        if objective == "spherical":
            origin = jnp.where(jnp.sum(jnp.square(origin)) > 0.25, origin, 0)
            handicap = jnp.where(jnp.any(centroids != 0, axis=1), 0.0, 1.0)  # a cosine of 0
        points = centroids - origin[None]
    book = kernels.prepare(
        points,
        metric=metric,
        precision=precision,
        kernel=kernel,
        handicap=handicap,
        model_axis=model_axis,
    )
    return Dictionary(centroids, origin, book, objective)


def match(dictionary: Dictionary, x: Array, *, model_axis: str | None = None) -> Array:
    """The label [n] of each row's best centroid, at the dictionary's precision."""
    x = x.astype(jnp.float32)
    if dictionary.origin is None:
        return kernels.search(dictionary.book, x, model_axis=model_axis).labels
    points = canonical(x, dictionary.objective) - dictionary.origin[None]
    labels = kernels.search(dictionary.book, points, model_axis=model_axis).labels
    if dictionary.objective == "euclidean":
        return labels
    return jnp.where(inverse_norm(x) == 0, 0, labels)  # a zero row ties everywhere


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


def tile_rows(d: int) -> int:
    """Rows to take through all steps at once: a cache's worth, or enough to fill an accelerator."""
    if on_cpu():
        return round_up(min(max(2**19 // d, 1024), 2**14), 16)
    return round_up(min(tile_values() // d, 2**24), 16)
