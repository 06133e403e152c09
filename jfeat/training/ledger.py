"""An iteration's statistics, kept up from the last one's by moving the rows that change label.

On a CPU, adding a row costs as much as searching a few hundred centroids, and after the first
iterations few rows change.
"""

from typing import TypeGuard

import jax
import numpy as np
from jax import Array

from jfeat.kmeans import Objective, Statistics
from jfeat.training import mesh as meshes
from jfeat.training.adding import add_up
from jfeat.training.choice import Choice
from jfeat.training.labelling import Labeller
from jfeat.training.monitor import Tick
from jfeat.training.passes import Passes
from jfeat.training.rows import HostRows, Rows
from jfeat.training.screening import REMEMBERING
from jfeat.training.subsets import Subset

CANCELLED = 256  # a cell is added up afresh once its mass or loss has fallen by this factor


class Ledger:
    """Holds the statistics that go with a `Labeller`'s labels."""

    @staticmethod
    def suits(rows: Rows, objective: Objective) -> TypeGuard[HostRows]:
        """Under gain-shape a row's term changes with its centroid, so no sum can be kept."""
        alone = rows.mesh.size == 1 and meshes.is_cpu(rows.mesh) and isinstance(rows, HostRows)
        return alone and objective != "gain-shape" and rows.batches > 2 and rows.n <= REMEMBERING

    def __init__(self, passes: Passes, rows: HostRows) -> None:
        self.passes, self.rows, self._labeller = passes, rows, Labeller(rows)
        self._kept: tuple[Statistics, Array] | None = None  # and the centroids that they are about
        self._peaks = np.zeros((2, passes.k), np.float32)

    def _enter(
        self,
        total: Statistics | None,
        some: Subset,
        centroids: Array,
        choice: Choice,
        before: np.ndarray | None = None,
    ) -> Statistics:
        """Add rows to their cells in `total`, and take them out of those that they had `before`."""
        passes, labels = self.passes, self._labeller.marks.labels[:, None]

        def add(total: Statistics, index: int, x: Array, weights: Array) -> Statistics:
            moves = [(weights, labels)]
            if before is not None:
                moves += [
                    (meshes.deal(some.mesh, -np.asarray(weights), some.size), before[:, None])
                ]
            for pull, cells in moves:
                found = some.columns(cells, index)
                total = passes.add(total, centroids, x, pull, found, choice.defer_loss)
            return total

        if total is not None and some.n < 4 * passes.k:  # fewer than fresh sums would be worth
            for index in range(some.batches):
                total = add(jax.block_until_ready(total), index, *some.batch(index))
        else:
            fresh = add_up(passes, some, centroids, add, lambda: None)
            total = fresh if total is None else passes.merge(total, fresh)
        return passes.close(total, centroids, choice.defer_loss)

    def _afresh(self, centroids: Array, choice: Choice) -> Statistics:
        self._peaks[:] = 0
        return self._enter(None, Subset(self.rows), centroids, choice)

    def _amended(self, centroids: Array, choice: Choice, before: np.ndarray) -> Statistics:
        assert self._kept
        passes, labels = self.passes, self._labeller.marks.labels
        changed = Subset.where(self.rows, lambda at: labels[at] != before[at])
        if changed.n > 0.4 * self.rows.n:
            return self._afresh(centroids, choice)
        total = passes.reopen(*self._kept, centroids, np.zeros(passes.k, bool))
        total = self._enter(total, changed, centroids, choice, before)
        # Rounding errors stay behind when a heavy or far row leaves a cell, or a centroid jumps.
        spoilt = (self._peaks > CANCELLED * self._sizes(total, choice)).any(axis=0)
        if not spoilt.any():
            return total
        self._peaks[:, spoilt] = 0
        total = passes.reopen(total, centroids, centroids, spoilt)
        return self._enter(
            total, Subset.where(self.rows, lambda at: spoilt[labels[at]]), centroids, choice
        )

    def _sizes(self, total: Statistics, choice: Choice) -> np.ndarray:
        return np.array([total.mass, total.mass if choice.defer_loss else total.loss])

    def statistics(self, centroids: Array, choice: Choice, tick: Tick) -> Statistics:
        """The result is good until the next call, which works in its place."""
        amend = self._kept and (self.passes.objective == "euclidean" or choice.defer_loss)
        before = self._labeller.marks.labels.copy()
        self._labeller.update(choice, tick)
        total = (
            self._amended(centroids, choice, before) if amend else self._afresh(centroids, choice)
        )
        self._kept = total, centroids
        self._peaks = np.maximum(self._peaks, self._sizes(total, choice))
        return total
