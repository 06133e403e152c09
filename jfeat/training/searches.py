"""The searches that a `Screen` chooses among."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jfeat import kernels
from jfeat.kmeans import shortlists
from jfeat.kmeans.shortlists import LENGTH, Labelled
from jfeat.training import mesh as meshes
from jfeat.training.audit import Audit
from jfeat.training.choice import Choice
from jfeat.training.passes import Passes, Search

REUSED = "shortlist"

_ranking = jax.jit(shortlists.ranking, static_argnames=("objective", "centre", "dtype"))


def plain(passes: Passes, centroids: Array, search: Search, origin: Array | None = None) -> Choice:
    """A search that gives each row's best centroid, and no more."""
    prepare = functools.partial(passes.prepare, search=search, origin=origin)
    dictionary = prepare(centroids)
    return Choice(search.precision, prepare, find=lambda x, _: Labelled(passes.find(dictionary, x)))


@functools.lru_cache(maxsize=8)
def _unlisted(passes: Passes, n: int) -> Array:
    return meshes.deal(passes.mesh, np.full((n, LENGTH), -1, np.int32))


class Shortlisting:
    """One iteration's searches that keep each row's best few centroids and settle among them."""

    def __init__(self, passes: Passes, centroids: Array, audit: Audit, *, kept: bool) -> None:
        self._passes, self._centroids, self._audit, self._kept = passes, centroids, audit, kept
        self._settlers: dict[Any, Callable[[Array, Any], Labelled]] = {}

    def _settler(self, coarse: bool) -> Callable[[Array, Any], Labelled]:
        audit = self._audit
        dtype = jnp.int8 if coarse and not audit.clustered else jnp.float32
        if dtype not in self._settlers:
            ranking = _ranking(self._centroids, audit.objective, audit.centre, audit.origin, dtype)
            self._settlers[dtype] = functools.partial(self._passes.settle, ranking)
        return self._settlers[dtype]

    def reuse(self, *, coarse: bool) -> Choice:
        """Settle among the last search's shortlists; `coarse` does so with int8 centroids."""
        return Choice(REUSED, None, settle=self._settler(coarse), lists=True)

    def search(
        self, precision: kernels.Precision, centre: bool, basis: Array | int | None = None
    ) -> Choice:
        """`basis` holds the directions to look along, or counts the first columns that do."""
        passes = self._passes
        columns, matrix = (basis, None) if isinstance(basis, int) else (None, basis)
        search = Search(precision, "portable", centre, columns)
        prepare = functools.partial(
            passes.prepare, search=search, origin=self._audit.origin, basis=matrix
        )
        dictionary = prepare(self._centroids)

        def find(rows: Any, held: Array | None) -> Labelled:
            old = _unlisted(passes, len(rows.codes)) if held is None else held
            return passes.draw_up(dictionary, rows, old)

        name = precision + " on leading directions" * (basis is not None)
        return Choice(
            name + f", new {REUSED}" * self._kept,
            prepare,
            functools.partial(passes.code, dictionary),
            find,
            self._settler(coarse=basis is not None),
            unsure=basis is not None or precision != "int8",
            lists=self._kept,
        )
