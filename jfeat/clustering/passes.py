"""Passes over rows of any size: batches go to the compiled steps, and what they return is kept."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jfeat.arrays import ceil_div
from jfeat.clustering import steps as compiled
from jfeat.clustering.sweeps import sweep
from jfeat.clustering.ways import Learner, Way, way_for
from jfeat.data.rows import Indexed, Rows
from jfeat.kmeans import Info, operands
from jfeat.kmeans.bounds import Bounds, Memory
from jfeat.kmeans.fitting import State, Tally
from jfeat.kmeans.objectives import ORIGIN_SAMPLE
from jfeat.monitor import Tick
from jfeat.parallel import mesh as meshes
from jfeat.parallel.mesh import DATA, MODEL


class Iteration(NamedTuple):
    info: Info  # on the host
    search: str  # the dearest rung that half of the rows reached
    searched: float  # the share of the rows that met all centroids


def host_rng(key: Array, *stream: int) -> np.random.Generator:
    return np.random.default_rng([*np.asarray(jax.random.key_data(key)).tolist(), *stream])


class Passes:
    """A fit in progress, from canonical centroids [k, d]."""

    def __init__(
        self,
        key: Array,
        rows: Rows,
        centroids: Any,
        how: Learner,
        passes: int,
        way: Way | None = None,
    ) -> None:
        self.rows, self.how, self._key, mesh = rows, how, key, rows.mesh
        self._steps, frame = way or way_for(rows, len(centroids), how, passes)
        self.plan = plan = self._steps.plan
        self._first = plan.rungs[bool(plan.movers)]  # the cheapest search of all centroids
        sample = np.zeros((1, rows.d), np.float32)
        if how.objective != "gain-shape":
            sample = rows.sample(host_rng(key, 1), ORIGIN_SAMPLE)[0]
        shares = meshes.deal(mesh, meshes.to_host(mesh, centroids), axis=MODEL)
        sample = np.resize(sample, (ORIGIN_SAMPLE, rows.d))
        self._state: State = self._steps.begin(shares, frame or sample)
        self._bounds: dict[int, Bounds] = {}
        self._prepared: dict[int, tuple[Any, ...]] = {}

    @property
    def centroids(self) -> Array:
        return self._steps.whole(self._state.centroids)

    @property
    def shares(self) -> Array:
        """The centroids, which stay on their model shards if they divide among them."""
        return self.centroids if self.plan.k < len(self._state.centroids) else self._state.centroids

    @property
    def memory(self) -> Memory | None:
        """A copy, since the next pass overwrites it."""
        bounds = [self._bounds[index] for index in sorted(self._bounds)]
        return Memory(self._state.drift, jax.tree.map(jnp.copy, bounds)) if bounds else None

    def recall(self, memory: Memory) -> None:
        """Go on from another fit's memory of the same rows, unless it was laid out otherwise."""
        mesh, rows = self.rows.mesh, self.rows
        shapes = [(self.plan.shortlist, rows.size * mesh.shape[DATA])] * rows.batches
        alike = [a.shape for a in memory.drift] == [a.shape for a in self._state.drift]
        if alike and [bounds.labels.shape for bounds in memory.bounds] == shapes:
            self._state = self._state._replace(
                drift=meshes.place(mesh, memory.drift, compiled.DRIFT)
            )
            self._bounds = dict(
                enumerate(
                    jax.tree.map(jnp.copy, meshes.place(mesh, b, compiled.BOUNDS))
                    for b in memory.bounds
                )
            )

    def _batch(self, index: int, x: Any, weights: Array) -> operands.Rows:
        """The first batches keep what is worked out from them, as far as there is room."""
        prepared = self._prepared.get(index) or self._steps.prepare_rows(
            self._state.frame, x, weights
        )
        size = sum(a.nbytes for a in jax.tree.leaves(prepared)) // self.rows.mesh.shape[DATA]
        if (index + 1) * size <= self.rows.spare_bytes:
            self._prepared[index] = prepared
        return operands.Rows(x, *prepared)

    def _tally(self, tick: Tick) -> Tally:
        steps, state = self._steps, self._state
        book = steps.prepare(state)

        def visit(tally: Tally, index: int, x: Any, weights: Array) -> Tally:
            bounds = self._bounds.get(index) or steps.unknown(weights)
            bounds, tally = steps.visit(state, book, self._batch(index, x, weights), bounds, tally)
            if self.plan.skips:
                self._bounds[index] = bounds
            return tally

        threads = state.centroids.size <= 2**26  # each thread has a tally of its own
        span = max(2**18, 16 * self.plan.k)
        return sweep(self.rows, steps.no_tally, visit, compiled.merge, span, tick, threads=threads)

    def _raw_key(self) -> np.ndarray:
        """One that every process can pass to a compiled function."""
        usual = jax.eval_shape(lambda: jax.random.key_data(jax.random.key(0)))
        return np.resize(np.asarray(jax.random.key_data(self._key)), usual.shape)

    def _whole_batch(self, number: int, tick: Tick) -> Iteration:
        counts = False
        while not counts:
            given = np.int32(number), self._state, self._tally(tick), np.float32(self.how.damping)
            found = self._steps.advance(None, *given)
            if not np.asarray(found[1].counts).all():  # most fits never need reseeding compiled
                del found
                found = self._steps.advance(self._raw_key(), *given)
            self._state, (info, counts, searched) = found[0], jax.device_get(found[1:])
            del given
            tick = tick if counts else lambda *_, tick=tick: tick(0)
        shares = dict(zip(self.plan.rungs, searched / max(info.counts.sum(), 1), strict=True))
        reached = [name for name, share in shares.items() if share >= 0.5]
        return Iteration(info, (reached or ["shortlist"])[-1], float(shares[self._first]))

    def _mini_batches(self, number: int, tick: Tick) -> Iteration:
        """Move the centroids after each random batch, to the mean of their rows in this pass."""
        rows, centroids, total = self.rows, self._state.centroids, None
        assert self.how.batch_size and isinstance(rows, Indexed)
        count = ceil_div(rows.n, self.how.batch_size)
        size = ceil_div(ceil_div(rows.n, count), rows.mesh.shape[DATA])
        damping = np.full(len(centroids), self.how.damping, np.float32)
        behind = meshes.deal(rows.mesh, damping, axis=MODEL)
        for at in np.array_split(host_rng(self._key, 2, number).permutation(rows.n), count):
            at.sort()
            batch = meshes.deal(rows.mesh, (rows.take(at), rows.weigh(at)), size)
            centroids, behind, part = self._steps.nudge(
                jax.block_until_ready(centroids), behind, *batch
            )
            total = part if total is None else compiled.merge(total, part)
            tick()
        centroids, info = self._steps.reseed(self._raw_key(), np.int32(number), centroids, total)
        self._state = self._state._replace(centroids=centroids)
        return Iteration(jax.device_get(info), self._first, 1.0)

    def run(self, iterations: range, tick: Tick) -> Iterator[Iteration]:
        for number in iterations:
            found = (self._mini_batches if self.how.batch_size else self._whole_batch)(number, tick)
            if not math.isfinite(found.info.objective):
                raise self.rows.complain()
            yield found
