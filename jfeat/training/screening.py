"""Choosing, at each iteration, the cheapest search that is good enough for these rows."""

import numpy as np
from jax import Array

from jfeat import kernels
from jfeat.arrays import round_up
from jfeat.kmeans.matching import Dictionary
from jfeat.training import mesh as meshes
from jfeat.training.passes import EXACT, Passes, Search
from jfeat.training.rows import Rows

REGRET = 7e-4  # of what is left unexplained, that wrong labels may add
WORTHWHILE = 2e10  # multiply-adds in a pass, below which float32 costs less than an audit


class Screen:
    """Audits reduced precision against float32 on a sample of the rows.

    The error is measured against what is left unexplained, both in total and row by row, so
    that neither an offset, a few huge dimensions nor some far rows can hide it.
    """

    def __init__(
        self,
        passes: Passes,
        rows: Rows,
        k: int,
        rng: np.random.Generator,
        precision: kernels.Precision | None,
        kernel: kernels.Kernel | None,
    ) -> None:
        self.passes, mesh = passes, rows.mesh

        def search(precision: kernels.Precision, centre: bool = True) -> Search:
            return Search(
                precision,
                kernel or kernels.default_kernel(precision, mesh.local_devices[0]),
                centre,
            )

        if precision is None and (k < 64 or rows.n * k * rows.d < WORTHWHILE):
            precision = "float32"
        self.ladder = [EXACT if precision in (None, "float32") else search(precision)]  # type: ignore[arg-type]
        if precision is not None:
            return
        self.ladder[:0] = [search("int8"), search("bfloat16")]
        x, weights = rows.sample(rng, int(np.clip(rows.n // 256, 512, 2048)))
        if not np.isfinite(x).all():
            raise rows.complain()
        directions = x / np.maximum(np.abs(x).max(axis=1, keepdims=True), 1e-37)
        mean = np.square(directions.mean(axis=0)).sum() / max(
            np.square(directions).sum(axis=1).mean(), 1e-37
        )
        if passes.objective == "spherical" and mean < 0.25:
            self.ladder.insert(0, search("int8", centre=False))
        shards = mesh.shape[meshes.DATA]
        padded = np.resize(x, (round_up(len(x), shards), rows.d)).reshape(shards, -1, rows.d)
        self.x, self.weights = meshes.shard_rows(mesh, lambda shard: padded[shard]), weights

    def _loss(self, dictionary: Dictionary) -> Array:
        return self.passes.best(dictionary, self.x)[1].loss

    def choose(self, centroids: Array) -> tuple[Search, Dictionary]:
        """The first search on the ladder that passes, with the centroids prepared for it."""
        *cheap, last = self.ladder
        fallback = self.passes.prepare(centroids, last)
        exact = self._loss(fallback) if cheap else None
        for search in cheap:
            dictionary = self.passes.prepare(centroids, search)
            losses = meshes.to_host(self.passes.mesh, [exact, self._loss(dictionary)])
            best, got = (np.asarray(loss, np.float64)[: len(self.weights)] for loss in losses)
            regret = np.maximum(got - best, 0)
            by_row = np.average(regret / np.maximum(got, 1e-37), weights=self.weights)
            if self.weights @ regret <= REGRET * (self.weights @ best) and by_row <= 2 * REGRET:
                return search, dictionary
        return last, fallback
