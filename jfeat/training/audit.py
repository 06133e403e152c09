"""A sample of rows on which cheap searches are held against float32.

A search's *regret* is what its labels leave unexplained beyond the best labels', as a share of
that. A row's part in it is measured both against the total and against the row's own loss, so
that neither an offset, a few huge dimensions nor some far rows can hide it.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jfeat.arrays import ceil_div
from jfeat.kmeans import Objective, assignment, matching
from jfeat.kmeans.shortlists import Labelled
from jfeat.training import mesh as meshes
from jfeat.training.rows import LARGEST, Indexed, Rows

# In these cases a few wrong labels can lead to another local minimum.
DELICATE = 0.25  # a typical row has less than this share of the spread left
TIGHT = 0.002  # (below this share, even two float32 searches disagree)
CLUSTERED = 1.15  # or its second-best centroid leaves this many times what the best one does
ALONE = 0.2  # or, at the start, many rows have this share of their gain from one centroid alone
NARROW = 1e-3  # 1 - cosine, below which only a centred float32 search can tell centroids apart
KEPT_VARIANCE = 0.8  # by a sixth of the directions, if a search along them is worth trying

_explain = jax.jit(matching.explain_own, static_argnames="objective")


class Audit:
    """Call `look` with each iteration's centroids, and then `regrets` with any labels."""

    def __init__(self, rows: Rows, objective: Objective, rng: np.random.Generator) -> None:
        mesh, cpu = rows.mesh, meshes.is_cpu(rows.mesh)
        wanted = min(max(rows.n // 128, 2048), 8192 if cpu else 2048)
        wanted = min(wanted, max(2**20 // rows.d, 1024)) if cpu else wanted
        self.x, self.weights = x, _ = rows.sample(rng, wanted)
        if not np.abs(x).max() <= LARGEST:
            raise rows.complain()
        # On a CPU, a sample padded to a whole batch saves compiling each search twice.
        size = ceil_div(len(x), mesh.shape[meshes.DATA])
        like_batch = cpu and size <= rows.size <= 2**16 and rows.batches >= 8
        self._batch = meshes.deal(
            mesh, x.astype(rows.dtype if like_batch else x.dtype), rows.size if like_batch else size
        )
        self._n = rows.n
        self._centroids: Any = None
        # A layer's rows are continuous, and it must be able to resume with no memory of a look.
        self._watchful, self.clustered = isinstance(rows, Indexed), False
        self._mesh, self._size = mesh, len(self._batch) // mesh.shape[meshes.DATA]
        self.objective, self._x = objective, meshes.replicate(mesh, x)
        self.spread = self._spread()
        # A median ignores outliers, and keeps whole numbers whole.
        few = self._canonical(x[:: ceil_div(len(x), 63)])
        self.origin = meshes.replicate(mesh, np.sort(few, axis=0)[len(few) // 2].astype(np.float32))
        # A spherical search is cheaper about the origin, if the rows surround it.
        self.centre = objective != "spherical" or self.spread < 0.375

    def _canonical(self, x: np.ndarray) -> np.ndarray:
        x = x.astype(np.float64)
        if self.objective != "spherical":
            return x
        return x / np.linalg.norm(x, axis=1, keepdims=True).clip(1e-300)

    def _spread(self) -> float:
        """About what a single centroid would leave unexplained, from typical pairs of rows."""
        x = self._canonical(self.x[:: ceil_div(self.x.size, 2**19)])
        if self.objective == "gain-shape":
            return float(np.median(np.square(x).sum(axis=1)))
        apart = np.median(np.square(x - np.roll(x, len(x) // 2, axis=0)).sum(axis=1))
        return float(apart / (4 if self.objective == "spherical" else 2))

    def _varying(self) -> np.ndarray:
        """The sample, less whatever no search need look at."""
        x = self.x / np.abs(self.x).max().clip(1e-37)
        if self.objective == "spherical":
            x = x / np.linalg.norm(x, axis=1, keepdims=True).clip(1e-37)
        return x if self.objective == "gain-shape" else x - x.mean(axis=0)

    def leading_columns(self) -> int | None:
        """The first quarter of wide rows, if it holds most of the variance, as after a PCA."""
        quarter = self.x.shape[1] // 256 * 64
        if quarter < 256:
            return None
        squares = np.square(self._varying()).sum(axis=0)
        return quarter if squares[:quarter].sum() > squares.sum() / 2 else None

    def leading_directions(self, rng: np.random.Generator) -> np.ndarray | None:
        """A basis for a search along a few directions, if much of the variance lies in them."""
        m = min(self.x.shape[1] // 192 * 32, 256, len(self.x) // 4)
        if not m:
            return None
        x = self._varying()
        held, x = x[::8], np.delete(x, slice(None, None, 8), axis=0)
        basis = rng.standard_normal((x.shape[1], m), np.float32)
        for slack in (0.1, 0):  # subspace iteration
            basis = np.linalg.qr(x.T @ (x @ basis))[0]
            if np.square(held @ basis).sum() < (KEPT_VARIANCE - slack) * np.square(held).sum():
                return None
        return basis

    def look(self, centroids: Array) -> None:
        """Label the sample exactly, and see what is `left` and what the rows are like."""
        first, spherical = self._centroids is None, self.objective == "spherical"
        self._centroids = centroids
        labels = self._best_two(self._x)
        self.labels = labels[:, 0]
        self._best = best = self._losses(labels[:, 0])
        self.left = float(np.average(best, weights=self.weights))
        apart = best > 1e-10 * self.spread  # a row that is a centroid says nothing
        typical = float(np.median(best[apart])) if apart.any() else 0.0
        self.tight = typical <= max(TIGHT * self.spread, NARROW * spherical)
        self.delicate = self.tight or typical <= DELICATE * self.spread
        self.clustered |= self._watchful and self.delicate
        if self._watchful and not self.clustered:
            second = self._losses(labels[:, 1])
            self.clustered = bool(np.mean(second > CLUSTERED * best) > 0.5)
            if first:
                far = self._losses(np.roll(labels[:, 0], len(labels) // 2))
                self.clustered |= bool(np.mean(second - best > ALONE * (far - best).clip(0)) > 0.25)
        self.wide = spherical and typical > 0.01  # cosines have digits to spare
        if not (self.centre or self.wide):
            self.centre = True
            self.look(centroids)

    def _best_two(self, x: Array) -> np.ndarray:
        options = self.objective, self.centre, self.origin
        return np.asarray(assignment.ranked(self._centroids, x, 2, *options))

    def exact(self, x: np.ndarray) -> Labelled:
        """Label any rows as `look` does, in pieces of the size that it has compiled."""

        def best(start: int) -> np.ndarray:
            piece = x.take(start + np.arange(len(self.x)), axis=0, mode="clip")
            return self._best_two(meshes.replicate(self._mesh, piece.astype(self.x.dtype)))[:, :1]

        return Labelled(np.concatenate([best(start) for start in range(0, len(x), len(self.x))]))

    def run(self, label: Callable[..., Any], *columns: Any) -> Any:
        """What `label` says of the sample and these values of its rows, on the host."""
        found = label(self._batch, *meshes.deal(self._mesh, columns, self._size))
        return jax.tree.map(lambda a: a[: len(self.x)], meshes.to_host(self._mesh, found))

    def _losses(self, labels: np.ndarray) -> np.ndarray:
        fit = _explain(self._centroids, self._x, labels, self.objective)
        return np.asarray(fit.loss, np.float64)

    def regrets(self, labels: np.ndarray, before: np.ndarray | None) -> np.ndarray:
        """Each row's part in the regret of `labels` [n], if it had others `before`."""
        got, best = self._losses(labels), self._best
        if before is not None:  # a row that fails to move also fails to pull its new centroid
            got = got + ((labels == before) & (got > best)) * best * len(self._centroids) / self._n
        # People quote the mean cosine too, and it may be the smaller of the two.
        stake = min(self.left, 1 - self.left) if self.objective == "spherical" else self.left
        stakes = np.minimum(stake, 2 * (got + np.quantile(best, 0.1))).clip(1e-37)
        return np.maximum(got - best, 0) / stakes * (self.weights / self.weights.sum())
