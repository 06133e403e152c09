"""Contrast normalisation, and PCA or ZCA whitening from mergeable moments."""

import functools
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jfeat.arrays import any_sharding, matmul, psum
from jfeat.errors import require

MOST_DIMENSIONS = 16384


class Moments(NamedTuple):
    weight: Array  # []: the number of rows, or the sum of their weights
    mean: Array  # [d]
    covariance: Array  # [d, d], with the divisor `weight`


class Whitener(NamedTuple):
    mean: Array  # [d]
    matrix: Array  # [d, m]
    inverse: Array  # [m, d]


def normalize(x: Array, *, eps: float) -> Array:
    """(x - mean) / sqrt(variance + eps) over the last axis. A constant row becomes exactly 0.

    >>> normalize(jnp.array([[1, 3], [7, 7]]), eps=0.0).tolist()
    [[-1.0, 1.0], [0.0, 0.0]]
    """
    x = jnp.asarray(x, jnp.float32)
    x = x - x[..., :1]
    x = x - x.mean(axis=-1, keepdims=True)
    variance = jnp.square(x).mean(axis=-1, keepdims=True) + eps
    return x * jax.lax.rsqrt(jnp.where(variance == 0, 1, variance))


def check_dimensions(d: int) -> None:
    require(
        d <= MOST_DIMENSIONS,
        f"whitening {d:,} dimensions needs a {4 * d * d / 1e9:,.1f} GB covariance; "
        f"use smaller patches or fewer channels, {MOST_DIMENSIONS:,} dimensions at most",
    )


@any_sharding
def moments(x: Array, *, weights: Array | None = None, data_axis: str | None = None) -> Moments:
    """The moments of rows [n, d], which may be sharded over `data_axis`."""
    require(x.ndim == 2, f"rows must be [n, d], not {x.shape}; flatten them")
    check_dimensions(x.shape[1])
    x = jnp.asarray(x, jnp.float32)
    weights = jnp.ones_like(x[:, 0]) if weights is None else jnp.asarray(weights, jnp.float32)
    weight = weights.sum()
    share = (weights / jnp.where(weight > 0, weight, 1))[:, None]
    rough = jnp.sum(share * x, axis=0)
    centred = x - rough[None]
    rest = jnp.sum(share * centred, axis=0)  # what rounding left of a large offset
    covariance = matmul((share * centred).T, centred) - jnp.outer(rest, rest)
    local = Moments(weight, rough + rest, covariance)
    return local if data_axis is None else merge_over(local, data_axis)


def merge(a: Moments, b: Moments) -> Moments:
    """The moments of both sets of rows."""
    weight = a.weight + b.weight
    share, step = b.weight / jnp.where(weight > 0, weight, 1), b.mean - a.mean
    within = a.covariance + share * (b.covariance - a.covariance)
    return Moments(
        weight, a.mean + share * step, within + share * (1 - share) * jnp.outer(step, step)
    )


def merge_over(local: Moments, axis: str) -> Moments:
    """`merge` over every shard of a mapped axis."""
    weight = psum(local.weight, axis)
    share = local.weight / jnp.where(weight > 0, weight, 1)
    mean = psum(share * local.mean, axis)
    step = local.mean - mean
    return Moments(weight, mean, psum(share * (local.covariance + jnp.outer(step, step)), axis))


@functools.partial(jax.jit, static_argnames=("components", "kind"))
def fit(
    moments: Moments,
    *,
    eps: float,
    components: int | None = None,
    kind: Literal["pca", "zca"] = "pca",
) -> Whitener:
    """Scale each principal direction by 1 / sqrt(its variance + eps).

    PCA gives the leading `components` directions, largest first; ZCA turns them back into the
    input's axes. A direction whose variance + eps is mere rounding is dropped, not amplified.
    """
    d = len(moments.mean)
    require(kind in ("pca", "zca"), f"kind is {kind!r}; choose 'pca' or 'zca'")
    require(
        components is None or 1 <= components <= d, f"components is {components}; choose 1 to {d}"
    )
    with jax.default_matmul_precision("float32"):  # TPUs build eigh from products
        variances, axes = jnp.linalg.eigh(moments.covariance)
    variances, axes = variances[::-1][:components], axes[:, ::-1][:, :components]
    largest = jnp.take_along_axis(axes, jnp.abs(axes).argmax(axis=0)[None], axis=0)
    axes = axes * jnp.sign(largest)  # the same on every device
    variances = jnp.maximum(variances, 0) + eps
    real = (variances > 1e-6 * variances[0]) | (eps > 0)
    spread = jnp.sqrt(jnp.where(real, variances, 1))
    matrix, inverse = axes * jnp.where(real, 1 / spread, 0)[None], spread[:, None] * axes.T
    if kind == "zca":
        matrix, inverse = matmul(matrix, axes.T), matmul(axes, inverse)
    return Whitener(moments.mean, matrix, inverse)


def apply(whitener: Whitener, x: Array) -> Array:
    """[..., d] -> [..., m]."""
    x = jnp.asarray(x, jnp.float32)
    return matmul(x - jnp.broadcast_to(whitener.mean, x.shape), whitener.matrix, whitener.matrix)


def invert(whitener: Whitener, z: Array) -> Array:
    """[..., m] -> [..., d]: the input, less what truncation dropped."""
    x = matmul(z, whitener.inverse)
    return x + jnp.broadcast_to(whitener.mean, x.shape)
