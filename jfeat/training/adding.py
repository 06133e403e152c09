"""An iteration's statistics, added up afresh from every row."""

from typing import Any

from jax import Array

from jfeat.kmeans import Statistics, learning
from jfeat.training.choice import Choice
from jfeat.training.monitor import Tick
from jfeat.training.passes import Passes
from jfeat.training.rows import Rows
from jfeat.training.sweeps import sweep


def add_up(passes: Passes, rows: Rows, centroids: Array, add: Any, tick: Tick) -> Statistics:
    """`sweep` for each device's own statistics."""
    span = learning.span_rows(*centroids.shape)
    threads = centroids.size <= 2**26  # each thread has sums of its own
    return sweep(rows, passes.start, add, passes.merge, span, tick, threads=threads)


class Adder:
    """Serves any rows on any mesh. Shortlists stay on the devices."""

    def __init__(self, passes: Passes, rows: Rows) -> None:
        self.passes, self.rows = passes, rows
        self._shortlists: dict[int, Array] = {}

    def statistics(self, centroids: Array, choice: Choice, tick: Tick) -> Statistics:
        def add(total: Statistics, index: int, x: Array, weights: Array) -> Statistics:
            found, _ = choice.draft(x, self._shortlists[index] if choice.recalls else None)
            found = choice.settle(x, found).candidates if choice.settle else found
            if choice.lists:
                self._shortlists[index] = found
            return self.passes.add(total, centroids, x, weights, found, choice.defer_loss)

        total = add_up(self.passes, self.rows, centroids, add, tick)
        return self.passes.close(total, centroids, choice.defer_loss)
