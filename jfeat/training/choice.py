"""How one iteration labels its rows."""

import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jfeat.kmeans.matching import Dictionary
from jfeat.kmeans.shortlists import Labelled


class Choice(NamedTuple):
    """Up to three steps on a batch: `code` it, `find` candidates, and `settle` their order."""

    name: str
    prepare: Callable[[Array], Dictionary] | None  # None if the last search's shortlists serve
    code: Callable[[Array], Any] = lambda x: x
    find: Callable[[Any, Any], Labelled] = lambda _, held: Labelled(held)  # held: see `recalls`
    settle: Callable[[Array, Any], Labelled] | None = None
    recheck: Callable[[np.ndarray], Labelled] | None = None  # rows whose best may be no candidate
    unsure: bool = False  # whether `find` leaves every row in doubt
    blind: bool = False  # whether `find` ignores most directions
    coding: Hashable = None  # if codes are worth keeping, the same for choices that share them
    lists: bool = False  # whether a later iteration may want this one's candidates
    recalls: bool = False  # whether `find` is to be given the rows' shortlists, rather than None
    defer_loss: bool = False
    travel: np.ndarray | None = None  # see `Marks`; given if rows may be skipped, now or later
    safety: float = math.inf  # rows that are safer than this keep their labels

    @property
    def searches(self) -> bool:
        return self.prepare is not None

    def draft(self, x: Array, held: Array | None) -> Labelled:
        return self.find(self.code(x), held)
