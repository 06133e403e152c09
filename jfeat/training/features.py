"""A layer's input rows, computed from crops by the layers below it."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from jfeat import network, whitening
from jfeat.arrays import ceil_div, even_tile, map_tiles, pad_rows, round_up, shard_start
from jfeat.clustering.sweeps import sweep
from jfeat.data.crops import Crops, Draws, cut
from jfeat.data.rows import Batch, Rows, Sample
from jfeat.devices import batch_rows, has_bfloat16, on_cpu, tile_values
from jfeat.monitor import Tick
from jfeat.network import Field, Network, input_shape
from jfeat.parallel import mesh as meshes
from jfeat.parallel.mesh import BY_BOTH, BY_DATA, DATA, MODEL, WHOLE
from jfeat.training.spill import Spill

WORTH_ROUNDING = 2**26  # values in all rows, below which bfloat16 would save under a second
AMPLIFIED = 10  # the largest gain of a whitener at which bfloat16 adds about 1% of noise


def rounded(below: Network, whitener: whitening.Whitener | None) -> tuple[Network, Any]:
    """With bfloat16 parameters, for quicker products, wherever that changes a row very little."""

    def layer_rounded(layer: network.Layer) -> network.Layer:
        kind = np.float32 if layer.activation == "triangle" else jnp.bfloat16  # distances cancel
        return dataclasses.replace(layer, filters=np.asarray(layer.filters).astype(kind))

    if whitener is not None:
        matrix = np.asarray(whitener.matrix)
        if np.linalg.norm(matrix, axis=0).max() <= AMPLIFIED:
            whitener = whitener._replace(matrix=matrix.astype(jnp.bfloat16))
    return dataclasses.replace(below, layers=tuple(map(layer_rounded, below.layers))), whitener


def rows_from(
    key: Array, draws: Draws, below: Network, field: Field, whitener: whitening.Whitener | None
) -> Batch:
    """One shard's batch. Whitened rows are bfloat16, whether they are then cached or not."""
    with jax.named_scope("crop"):
        crops = cut(key, draws, below.crop)
    with jax.named_scope("encode"):
        maps = network.forward(below, crops)

    def in_tile(maps: Array) -> tuple[Array, Array]:
        x = lax.optimization_barrier(network.inputs(field, maps))  # or XLA normalises twice
        varied = jnp.abs(x).max(axis=2) > 0
        return (
            x if whitener is None else whitening.apply(whitener, x).astype(jnp.bfloat16)
        ), varied

    with jax.named_scope("whiten"):
        x, varied = map_tiles(in_tile, maps, 512 if on_cpu() else 2**16)
    # Flat crops and patches are common (bars, skies), all alike, and would capture filters.
    flat = crops.reshape(len(crops), -1)
    live = (draws.shapes[:, 0] > 0) & (flat.max(axis=1) > flat.min(axis=1))
    return x.reshape(-1, x.shape[2]), (varied & live[:, None]).reshape(-1).astype(jnp.float32)


@functools.cache
def compiled(mesh: Mesh) -> Callable[..., Batch]:
    return meshes.spread(mesh, rows_from, (WHOLE, BY_DATA, WHOLE, WHOLE, WHOLE), BY_DATA)


@functools.cache
def _joiner(mesh: Mesh) -> Callable[[list[Batch]], Batch]:
    def join(pieces: list[Batch]) -> Batch:
        return jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *pieces)

    return meshes.spread(mesh, join, BY_DATA, BY_DATA)


@functools.cache
def _cutter(mesh: Mesh, length: int, positions: int) -> Callable[[Batch, Any], Batch]:
    def crops_from(batch: Batch, first: Array) -> Batch:
        by_crop = (a.reshape(-1, positions, *a.shape[1:]) for a in batch)
        x, weights = (lax.dynamic_slice_in_dim(a, first, length) for a in by_crop)
        return x, weights

    return meshes.spread(mesh, crops_from, (BY_DATA, WHOLE), BY_DATA)


def batch_crops(length: int, positions: int, d: int, m: int | None) -> tuple[int, int]:
    """How many of its `length` crops a shard encodes at once, and how many make a batch.

    Each gives `positions` rows of `d` values. K-means, on `m` whitened ones, needs larger batches.
    """
    values = 2**21 if on_cpu() else tile_values() // 4
    piece = max(min(values // (positions * d), values // 2048), 16)
    step = even_tile(length, max(batch_rows(m) // 2 // positions if m else 0, piece))
    piece = even_tile(step, piece, 16)
    return piece, round_up(step, piece)


class Features(Rows):
    """The rows of the first `total` crops: normalised and, given a whitener, whitened."""

    def __init__(
        self,
        crops: Crops,
        below: Network,
        field: Field,
        total: int,
        whitener: whitening.Whitener | None = None,
        cache_bytes: int = 0,
    ) -> None:
        self.crops, self.total, mesh = crops, total, crops.mesh
        self.positions, d = input_shape(below, field)
        if total * self.positions * d >= WORTH_ROUNDING and has_bfloat16():
            below, whitener = rounded(*meshes.to_host(mesh, (below, whitener)))
        self._given = meshes.replicate(mesh, (below, field, whitener))
        m = whitener and whitener.matrix.shape[1]
        self._piece, self._step = batch_crops(crops.length(total), self.positions, d, m)
        batches = ceil_div(crops.length(total), self._step)
        self._spill = Spill(mesh) if whitener and cache_bytes and meshes.is_cpu(mesh) else None
        super().__init__(
            mesh, total * self.positions, m or d, self._step * self.positions, batches, cache_bytes
        )

    @property
    def spare_bytes(self) -> int:
        """Half the usual, since the rows themselves are cached as well."""
        return super().spare_bytes // 2

    def _make(self, index: int) -> Batch:
        if self._spill and (batch := self._spill.get(index)):
            return batch
        pieces: list[Batch] = []
        for start in range(index * self._step, (index + 1) * self._step, self._piece):
            draws = self.crops.draws(start, self._piece, self.total)
            jax.block_until_ready(pieces[-1:])
            pieces.append(compiled(self.mesh)(self.crops.key, draws, *self._given))
        batch = _joiner(self.mesh)(pieces) if len(pieces) > 1 else pieces[0]
        if self._spill and index >= self._cached_batches(batch):
            self._spill.put(index, batch)
        return batch

    def sample(self, rng: np.random.Generator, count: int) -> Sample:
        """One patch of each of the first crops, which are random already; more if crops are few."""
        each = min(ceil_div(2 * count, self.total), self.positions)
        start = rng.integers(self.positions)
        found: list[np.ndarray] = []
        # Every host gets what is gathered, so that is only about as much as is wanted.
        size = min(ceil_div(count + count // 4, each * self.mesh.shape[DATA]), self._step)
        for index, first in itertools.product(range(self.batches), range(0, self._step, size)):
            length = min(size, self._step - first)
            part = _cutter(self.mesh, length, self.positions)(self.batch(index), np.int32(first))
            x, weights = self.crops.in_order(
                index * self._step + first, length, *meshes.to_host(self.mesh, part)
            )
            crop = np.arange(len(x))[:, None]
            at = (start + crop + np.arange(each)) % self.positions
            start += len(x)
            found.append(x[crop, at][weights[crop, at] > 0])
            if sum(map(len, found)) >= count:
                break
        x = np.concatenate(found)[:count].astype(np.float32)
        return x, np.ones(len(x), np.float32)


@functools.cache
def _moment_steps(mesh: Mesh) -> tuple[Any, Any, Any]:
    def of_batch(x: Array, weights: Array) -> whitening.Moments:
        """There is no dictionary yet, so the model axis takes a share of the rows too."""
        share = ceil_div(len(x), mesh.shape[MODEL])
        start, whole = shard_start(share, MODEL), share * mesh.shape[MODEL]
        x, weights = (
            lax.dynamic_slice_in_dim(pad_rows(a, whole), start, share) for a in (x, weights)
        )
        with jax.named_scope("moments"):
            return meshes.wrap(whitening.moments(x, weights=weights))

    def close(local: whitening.Moments) -> whitening.Moments:
        return whitening.merge_over(whitening.merge_over(meshes.unwrap(local), MODEL), DATA)

    return (
        meshes.spread(mesh, of_batch, BY_DATA, BY_BOTH),
        jax.jit(jax.vmap(whitening.merge), donate_argnums=0),
        meshes.spread(mesh, close, BY_BOTH, WHOLE),
    )


def moments_of(rows: Rows, tick: Tick) -> whitening.Moments:
    of_batch, merge, close = _moment_steps(rows.mesh)

    def add(total: Any, _: int, x: Array, weights: Array) -> whitening.Moments:
        return of_batch(x, weights) if total is None else merge(total, of_batch(x, weights))

    return close(sweep(rows, lambda: None, add, merge, 2**18, tick))
