"""Choosing, at each iteration, the cheapest search that is good enough for these rows.

Each cheap search is audited against float32 on a sample. Its *regret* is what its labels leave
unexplained beyond the best labels', as a share of that. It is measured both in total and row by
row, so that neither an offset, a few huge dimensions nor some far rows can hide it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jfeat import kernels
from jfeat.arrays import ceil_div
from jfeat.kmeans import assignment, matching
from jfeat.training import mesh as meshes
from jfeat.training.passes import EXACT, Passes, Search
from jfeat.training.rows import LARGEST, Rows

REGRET = 5e-4  # the most for one search, or for a shortlist over all the iterations that use it
# If a typical row has less than this share of the spread left, the rows lie in tight clusters or
# in few dimensions. A few wrong labels then lead to another local minimum, so none is risked.
DELICATE = 0.25
NARROW = 1e-3  # 1 - cosine, below which only a centred float32 search can tell centroids apart
SETTLED = 0.05  # the most that the objective may fall while a shortlist is trusted
SHORTLIST = 4  # centroids that a row remembers
SHORTLIST_ROWS = 2**26  # the most rows on a device that do: 1 GiB
WORTHWHILE = 2e10  # multiply-adds in a pass, below which float32 costs less than an audit
KEPT_VARIANCE = 0.8  # by leading directions that are worth trying a search on
REUSED = "shortlist"

_explain = jax.jit(matching.explain_own, static_argnames="objective")


class Choice(NamedTuple):
    name: str
    search: Search | None  # None if the last search's shortlists still serve
    find: Callable[[int, Array], Array]  # from a batch's number and rows to labels [n, 1]
    defer_loss: bool = False


def _surround_origin(x: np.ndarray) -> bool:
    x = x / np.abs(x).max(axis=1, keepdims=True).clip(1e-37)
    return bool(np.square(x.mean(axis=0)).sum() < 0.25 * np.square(x).sum(axis=1).mean())


def _spread(x: np.ndarray, objective: str) -> float:
    """About what a single centroid would leave unexplained, judged from typical pairs of rows."""
    x = x.astype(np.float64)
    if objective == "spherical":
        x = x / np.linalg.norm(x, axis=1, keepdims=True).clip(1e-300) / np.sqrt(2)
    elif objective == "gain-shape":
        return float(np.median(np.square(x).sum(axis=1)))
    return float(np.median(np.square(x - np.roll(x, len(x) // 2, axis=0)).sum(axis=1)) / 2)


def _leading_directions(
    x: np.ndarray, objective: str, rng: np.random.Generator
) -> np.ndarray | None:
    """An orthonormal basis [d, m] for a sixth of the dimensions, if most variance lies in it."""
    m = min(x.shape[1] // 192 * 32, 256, len(x) // 4)
    if not m:
        return None
    x = x / np.abs(x).max().clip(1e-37)
    x = x / np.linalg.norm(x, axis=1, keepdims=True).clip(1e-37) if objective == "spherical" else x
    x = x if objective == "gain-shape" else x - x.mean(axis=0)
    held, x = x[::8], np.delete(x, slice(None, None, 8), axis=0)
    basis = rng.standard_normal((x.shape[1], m), np.float32)
    for _ in range(2):  # subspace iteration
        basis = np.linalg.qr(x.T @ (x @ basis))[0]
        if np.square(held @ basis).sum() < (KEPT_VARIANCE - 0.1) * np.square(held).sum():
            return None
    return basis if np.square(held @ basis).sum() >= KEPT_VARIANCE * np.square(held).sum() else None


class Screen:
    """Tries searches from the cheapest up, and ends at float32.

    On a CPU a search keeps each row's best few centroids. Float32 settles among them, and later
    iterations skip the search for as long as those shortlists pass the audit.
    """

    def __init__(
        self,
        passes: Passes,
        rows: Rows,
        rng: np.random.Generator,
        precision: kernels.Precision | None,
        kernel: kernels.Kernel | None,
        *,
        prune: bool,
    ) -> None:
        self.passes, mesh, k = passes, rows.mesh, passes.k
        cpu = meshes.is_cpu(mesh)
        prune &= cpu and kernel in (None, "portable") and mesh.shape[meshes.MODEL] == 1
        count = SHORTLIST if prune and precision is None else 1
        self._remember = count > 1 and rows.size * rows.batches <= SHORTLIST_ROWS
        self._shortlists: dict[int, Array] = {}
        self._sample_shortlists: Array | None = None
        self._regret = 0.0  # that the shortlists have run up
        self._left = 0.0  # unexplained when they were made

        def search(precision: kernels.Precision, centre: bool = True) -> Search:
            fastest = kernels.default_kernel(precision, mesh.local_devices[0])
            return Search(precision, kernel or fastest, centre, count)

        self._ladder: list[tuple[Search, Array | None]] = []
        self._last = EXACT if precision in (None, "float32") else search(precision)
        if precision is not None or k <= (256 if cpu else 32) or rows.n * k * rows.d < WORTHWHILE:
            return
        wanted = min(max(rows.n // 128, 2048), 4096 if cpu else 2048, matching.batch_rows(rows.d))
        x, self._weights = rows.sample(rng, wanted)
        if not np.abs(x).max() <= LARGEST:
            raise rows.complain()
        wide = passes.objective == "spherical" and _surround_origin(x)
        self._ladder = [(search("int8", centre=False), None)] if wide else []
        self._ladder += [(search("int8"), None), (search("bfloat16"), None)]
        if (
            count > 1
            and k >= 1024
            and (basis := _leading_directions(x, passes.objective, rng)) is not None
        ):
            self._ladder.insert(0, (search("int8"), meshes.replicate(mesh, basis)))
        # On a CPU, a sample padded to a whole batch saves compiling the search twice.
        size = ceil_div(len(x), mesh.shape[meshes.DATA])
        like_batch = cpu and size <= rows.size <= 2**15 and rows.batches >= 16
        self._batch = meshes.deal(
            mesh, x.astype(rows.dtype if like_batch else x.dtype), rows.size if like_batch else size
        )
        self._x = meshes.replicate(mesh, x)
        self._spread = _spread(x, passes.objective)

    def forget(self) -> None:
        """Drop the shortlists, which cannot know of a reseeded centroid."""
        self._sample_shortlists = None

    def _audit(self, centroids: Array, found: Array, exact: Array) -> float:
        labels = meshes.to_host(self.passes.mesh, found)[: len(self._weights)]
        got, best = (self._loss(centroids, a) for a in (labels, exact))
        regret, weights = np.maximum(got - best, 0), self._weights
        by_row = np.average(regret / (got + np.quantile(best, 0.1)).clip(1e-37), weights=weights)
        return max(weights @ regret / max(weights @ best, 1e-37), by_row / 2)

    def _loss(self, centroids: Array, labels: Any) -> np.ndarray:
        fit = _explain(centroids, self._x, np.asarray(labels)[:, 0], self.passes.objective)
        return np.asarray(fit.loss, np.float64)

    def _plain(self, centroids: Array) -> Choice:
        search, dictionary = self._last, self.passes.prepare(centroids, self._last)
        return Choice(search.precision, search, lambda _, x: self.passes.find(dictionary, x, 1))

    def choose(self, centroids: Array) -> Choice:
        """How to label rows with these centroids."""
        passes = self.passes
        if not self._ladder:
            return self._plain(centroids)
        exact, fit = assignment.ranked(centroids, self._x, 1, passes.objective)
        losses, spherical = np.asarray(fit.loss)[:, 0], passes.objective == "spherical"
        left = float(np.average(losses, weights=self._weights))
        apart = losses[losses > 1e-10 * self._spread]  # a row that is a centroid says nothing
        typical = float(np.median(apart)) if len(apart) else 0.0
        if typical < max(DELICATE * self._spread, NARROW * spherical):
            self.forget()
            return self._plain(centroids)
        defer_loss = spherical and typical > 0.01
        ranking = passes.ranking(centroids) if self._ladder[0][0].candidates > 1 else None

        def settled(x: Array, found: Array) -> Array:
            return passes.settle(ranking, x, found) if found.shape[1] > 1 else found

        if self._sample_shortlists is not None and left > (1 - SETTLED) * self._left:
            self._regret += self._audit(
                centroids, settled(self._batch, self._sample_shortlists), exact
            )
            if self._regret <= REGRET:
                return Choice(
                    REUSED, None, lambda i, x: settled(x, self._shortlists[i]), defer_loss
                )
        self.forget()
        for search, basis in self._ladder:
            dictionary = passes.prepare(centroids, search, basis)
            found = passes.find(dictionary, self._batch, search.candidates)
            self._regret = self._audit(centroids, settled(self._batch, found), exact)
            if self._regret <= REGRET:
                break
        else:
            return self._plain(centroids)
        if remember := self._remember:
            self._sample_shortlists, self._left = found, left

        def find(index: int, x: Array) -> Array:
            found = passes.find(dictionary, x, search.candidates)
            if remember:
                self._shortlists[index] = found
            return settled(x, found)

        name = search.precision + ("" if basis is None else " on leading directions")
        return Choice(name + (f", new {REUSED}" if remember else ""), search, find, defer_loss)
