"""Some of the rows on a host, in batches of the shape that is already compiled."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jfeat.arrays import ceil_div
from jfeat.training import buffers
from jfeat.training import mesh as meshes
from jfeat.training.rows import Batch, HostRows, Rows, Sample
from jfeat.training.sweeps import in_order


class Subset(Rows):
    """The rows with these increasing numbers, or all of them."""

    def __init__(self, rows: HostRows, at: np.ndarray | None = None) -> None:
        self._rows, self._at = rows, at
        n = rows.n if at is None else len(at)
        super().__init__(rows.mesh, n, rows.d, rows.size, ceil_div(n, rows.size), 0)

    @staticmethod
    def where(rows: HostRows, test: Callable[[slice], np.ndarray]) -> "Subset":
        """The rows that pass a test, which is put to a range of them at a time."""

        def within(start: int) -> np.ndarray:
            return np.flatnonzero(test(slice(start, start + 2**18))) + start

        at = np.concatenate(list(in_order(within, range(0, rows.n, 2**18), rows.mesh)))
        return Subset(rows, at if len(at) < rows.n else None)

    def narrowed(self, wanted: np.ndarray) -> "Subset":
        """Those of these rows that a mask over all rows marks."""
        at = np.flatnonzero(wanted) if self._at is None else self._at[wanted[self._at]]
        return self if len(at) == self.n else Subset(self._rows, at)

    def count(self, index: int) -> int:
        """A batch's rows, without its padding."""
        return min(self.size, self.n - index * self.size)

    def numbers(self, index: int) -> Any:
        cut = slice(index * self.size, index * self.size + self.count(index))
        return cut if self._at is None else self._at[cut]

    def columns(self, arrays: Any, index: int) -> Any:
        """A batch's entries of arrays that have one for every row."""
        at = self.numbers(index)

        def entries(a: np.ndarray) -> np.ndarray:
            if not isinstance(at, slice):
                return buffers.take(a, at)
            return a[at].copy() if a.flags.writeable else a[at]  # the device uses it in place

        return meshes.deal(self.mesh, jax.tree.map(entries, arrays), self.size)

    def each(self, work: Callable[[int], Any], keep: Callable[[Any, Any], object]) -> None:
        """For each batch, `keep` its rows' numbers and the arrays that `work` gives for them."""

        def run(index: int) -> None:
            count = self.count(index)
            keep(self.numbers(index), jax.tree.map(lambda a: np.asarray(a)[:count], work(index)))

        list(in_order(run, range(self.batches), self.mesh))

    def _make(self, index: int) -> Batch:
        return self._rows.batch(index) if self._at is None else self._rows.pick(self.numbers(index))

    def sample(self, rng: np.random.Generator, count: int, *, seeds: bool = False) -> Sample:
        return self._rows.sample(rng, count)
