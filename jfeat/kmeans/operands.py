"""Rows and centroids, made ready for the search."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jfeat import kernels
from jfeat.arrays import (
    gather,
    inverse_norm,
    map_tiles,
    shard_start,
    take,
)
from jfeat.devices import cache_rows
from jfeat.kernels import FAR, Codebook, Quantized
from jfeat.kmeans import leading
from jfeat.kmeans.bounds import rounding_of
from jfeat.kmeans.leading import Frame
from jfeat.kmeans.plan import GLANCED, Plan


class Rows(NamedTuple):
    """Rows, with what is worked out from them once."""

    x: Any  # [n, d], of any type; it is only ever read through `take`
    weights: Array  # [n]; 0 for a row that has no direction but needs one
    gain: Array | None  # [n]: makes a row canonical
    quantized: Quantized | None  # about the origin, for the first rung if that is below float32

    def raw(self, at: Array) -> Array:
        return take(self.x, at).astype(jnp.float32)

    def canonical(self, at: Array) -> Array:
        return self.raw(at) if self.gain is None else self.raw(at) * take(self.gain, at)[:, None]


def _first(plan: Plan, points: Array, basis: Array | None) -> Quantized:
    """Points about the origin, as the first rung takes them."""
    points = leading.stand_ins(points, basis) if plan.width else points
    return kernels.quantize(points, plan.ladder[0])


def tails_of(stand_ins: Quantized, at: Array) -> Array:
    last = jnp.stack([at, jnp.full_like(at, stand_ins.codes.shape[1] - 1)])
    return stand_ins.codes.at[*last].get(mode="clip") * take(stand_ins.sizes, at)[:, 0]


def prepare_rows(plan: Plan, frame: Frame, x: Any, weights: Array) -> Rows:
    origin, basis = frame

    def in_tile(at: Array) -> tuple[Array | None, Quantized | None]:
        points, gain = take(x, at).astype(jnp.float32), None
        if plan.objective != "euclidean":
            gain = inverse_norm(points)
            points = points * gain[:, None]
        if len(plan.ladder) <= 1:
            return gain, None
        return gain, _first(plan, points - origin[None], basis)

    every = jnp.arange(len(weights), dtype=jnp.int32)
    gain, quantized = map_tiles(in_tile, every, cache_rows(len(origin)))
    return Rows(x, weights if gain is None else jnp.where(gain == 0, 0, weights), gain, quantized)


class Dictionary(NamedTuple):
    """One model shard's centroids, ready to meet any number of rows."""

    centroids: Array  # [k, d], canonical
    handicap: Array  # [k], added to squared distances: 1 for a zero direction, `FAR` for padding
    origin: Array  # [d]
    books: tuple[Codebook, ...]  # one for each of `plan.ladder`
    rounding: Array  # [len(plan.ladder) + 1, 2, 2]; see `rounding_of`
    movers: tuple[Array, Codebook] | None  # their numbers, and their part of the first book
    tails: Array | None  # of the stand-ins of all shards' centroids


def handicap_of(plan: Plan, centroids: Array) -> Array:
    k = len(centroids)
    blank = (jnp.sum(centroids * centroids, axis=1) == 0) & (plan.objective != "euclidean")
    real = jnp.arange(k) + shard_start(k, plan.model_axis) < plan.k
    return jnp.where(real, blank.astype(jnp.float32), FAR)


def prepare(plan: Plan, centroids: Array, frame: Frame, movers: Array | None = None) -> Dictionary:
    (origin, basis), handicap = frame, handicap_of(plan, centroids)

    def in_tile(tile: tuple[Array, Array]) -> list[Quantized]:
        points = jnp.where(tile[1][:, None] < FAR, tile[0] - origin[None], 0)
        return [
            kernels.quantize(points, precision) if rung else _first(plan, points, basis)
            for rung, precision in enumerate(plan.ladder)
        ]

    quantized = map_tiles(in_tile, (centroids, handicap), cache_rows(len(origin)))
    rounding = [rounding_of(each, plan.model_axis) for each in quantized[:-1]]
    rounding += [jnp.zeros((2, 2), jnp.float32)] * 2
    quantized = [each.handicapped(handicap) for each in quantized]

    def book(points: Quantized, lanes: int) -> Codebook:
        kernel = "portable" if points.codes.dtype == jnp.float32 else plan.kernel
        either_sign = plan.objective == "gain-shape"
        return kernels.arrange(points, either_sign=either_sign, lanes=lanes, kernel=kernel)

    glance = None
    if plan.movers and movers is not None:
        glance = movers, book(jax.tree.map(lambda a: take(a, movers), quantized[0]), 8 * GLANCED)
    # Few rows get as far as float32 behind another product, so there every centroid has a lane.
    lanes = [plan.lanes] * max(len(quantized) - 1, 1) + [len(centroids)]
    books = tuple(map(book, quantized, lanes))
    tails = tails_of(quantized[0], jnp.arange(len(centroids))) if plan.width else None
    tails = gather(tails, plan.model_axis) if plan.model_axis else tails
    return Dictionary(centroids, handicap, origin, books, jnp.stack(rounding), glance, tails)
