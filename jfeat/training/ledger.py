"""An iteration's statistics, kept up from the last one's by moving the rows that change label.

On a CPU, adding a row costs as much as searching a few hundred centroids, and after the first
iterations few rows change.
"""

import math
from collections.abc import Callable
from typing import Any, TypeGuard

import jax
import numpy as np
from jax import Array

from jfeat.arrays import ceil_div
from jfeat.kmeans import Objective, Statistics
from jfeat.training import mesh as meshes
from jfeat.training.adding import add_up
from jfeat.training.marks import Marks
from jfeat.training.monitor import Tick
from jfeat.training.passes import Passes
from jfeat.training.rows import Batch, HostRows, Rows, Sample
from jfeat.training.screening import REMEMBERING, Choice
from jfeat.training.sweeps import in_order

CANCELLED = 256  # a cell is added up afresh once its mass or loss has fallen by this factor


class _Some(Rows):
    """The rows with these increasing numbers, or all of them, in batches of the same shape."""

    def __init__(self, rows: HostRows, at: np.ndarray | None = None) -> None:
        self._rows, self._at = rows, at
        n = rows.n if at is None else len(at)
        super().__init__(rows.mesh, n, rows.d, rows.size, ceil_div(n, rows.size), 0)

    def numbers(self, index: int) -> Any:
        cut = slice(index * self.size, min((index + 1) * self.size, self.n))
        return cut if self._at is None else self._at[cut]

    def column(self, values: np.ndarray, index: int) -> Array:
        """A batch's entries of an array that has one for every row."""
        at = self.numbers(index)
        # A copy, since the device may use it in place after the marks have changed.
        found = values[at].copy() if isinstance(at, slice) else values.take(at, axis=0)
        return meshes.deal(self.mesh, found, self.size)

    def _make(self, index: int) -> Batch:
        return self._rows.batch(index) if self._at is None else self._rows.pick(self.numbers(index))

    def sample(self, rng: np.random.Generator, count: int, *, seeds: bool = False) -> Sample:
        return self._rows.sample(rng, count)


class Ledger:
    """Holds every row's label on the host, and the statistics that go with them."""

    @staticmethod
    def suits(rows: Rows, objective: Objective) -> TypeGuard[HostRows]:
        """Under gain-shape a row's term changes with its centroid, so no sum can be kept."""
        alone = rows.mesh.size == 1 and meshes.is_cpu(rows.mesh) and isinstance(rows, HostRows)
        return alone and objective != "gain-shape" and rows.batches > 2 and rows.n <= REMEMBERING

    def __init__(self, passes: Passes, rows: HostRows) -> None:
        self.passes, self.rows, self.marks = passes, rows, Marks(rows.n)
        self._kept: tuple[Statistics, Array] | None = None  # and the centroids that they are about
        self._peaks = np.zeros((2, passes.k), np.float32)

    def _where(self, test: Callable[[slice], np.ndarray]) -> _Some:
        def within(start: int) -> np.ndarray:
            return np.flatnonzero(test(slice(start, start + 2**18))) + start

        found = in_order(within, range(0, self.rows.n, 2**18), self.rows.mesh)
        return _Some(self.rows, np.concatenate(list(found)))

    def _label(self, some: _Some, index: int, x: Array, choice: Choice) -> None:
        held = some.column(self.marks.shortlists, index) if choice.recalls else None
        found, count = choice.label(x, held), min(some.size, some.n - index * some.size)
        on_host = jax.tree.map(lambda a: np.asarray(a)[:count], found)
        self.marks.note(some.numbers(index), on_host, choice.travel)

    def _relabel(self, choice: Choice, tick: Tick) -> None:
        marks, travel, some = self.marks, choice.travel, _Some(self.rows)
        if travel is not None and choice.safety < math.inf:
            some = self._where(lambda at: ~(marks.safety(at, travel) > choice.safety))
        for _ in in_order(
            lambda index: self._label(some, index, some.batch(index)[0], choice),
            range(some.batches),
            some.mesh,
        ):
            tick()
        tick(self.rows.batches - some.batches)

    def _enter(
        self,
        total: Statistics | None,
        some: _Some,
        centroids: Array,
        choice: Choice,
        before: np.ndarray | None = None,
    ) -> Statistics:
        """Add rows to their cells in `total`, and take them out of those that they had `before`."""
        passes, labels = self.passes, self.marks.labels[:, None]

        def add(total: Statistics, index: int, x: Array, weights: Array) -> Statistics:
            moves = [(weights, labels)]
            if before is not None:
                moves += [
                    (meshes.deal(some.mesh, -np.asarray(weights), some.size), before[:, None])
                ]
            for pull, cells in moves:
                found = some.column(cells, index)
                total = passes.add(total, centroids, x, pull, found, choice.defer_loss)
            return total

        if total is not None and some.n < 4 * passes.k:  # fewer than fresh sums would be worth
            for index in range(some.batches):
                total = add(jax.block_until_ready(total), index, *some.batch(index))
        else:
            fresh = add_up(passes, some, centroids, add, lambda: None)
            total = fresh if total is None else passes.merge(total, fresh)
        return passes.close(total, centroids, choice.defer_loss)

    def _afresh(self, centroids: Array, choice: Choice, tick: Tick) -> Statistics:
        passes, every = self.passes, _Some(self.rows)

        def add(total: Statistics, index: int, x: Array, weights: Array) -> Statistics:
            self._label(every, index, x, choice)
            labels = every.column(self.marks.labels[:, None], index)
            return passes.add(total, centroids, x, weights, labels, choice.defer_loss)

        total = add_up(passes, every, centroids, add, tick)
        return passes.close(total, centroids, choice.defer_loss)

    def _amended(self, centroids: Array, choice: Choice, tick: Tick) -> Statistics:
        assert self._kept
        passes, labels, before = self.passes, self.marks.labels, self.marks.labels.copy()
        self._relabel(choice, tick)
        changed = self._where(lambda at: labels[at] != before[at])
        if changed.n > 0.4 * self.rows.n:
            self._peaks[:] = 0
            return self._enter(None, _Some(self.rows), centroids, choice)
        total = passes.reopen(*self._kept, centroids, np.zeros(passes.k, bool))
        total = self._enter(total, changed, centroids, choice, before)
        # Rounding errors stay behind when a heavy or far row leaves a cell, or a centroid jumps.
        spoilt = (self._peaks > CANCELLED * self._sizes(total, choice)).any(axis=0)
        if not spoilt.any():
            return total
        self._peaks[:, spoilt] = 0
        total = passes.reopen(total, centroids, centroids, spoilt)
        return self._enter(total, self._where(lambda at: spoilt[labels[at]]), centroids, choice)

    def _sizes(self, total: Statistics, choice: Choice) -> np.ndarray:
        return np.array([total.mass, total.mass if choice.defer_loss else total.loss])

    def statistics(self, centroids: Array, choice: Choice, tick: Tick) -> Statistics:
        """The result is good until the next call, which works in its place."""
        if self._kept and (self.passes.objective == "euclidean" or choice.defer_loss):
            total = self._amended(centroids, choice, tick)
        else:
            self._peaks[:] = 0
            total = self._afresh(centroids, choice, tick)
        self._kept = total, centroids
        self._peaks = np.maximum(self._peaks, self._sizes(total, choice))
        return total
