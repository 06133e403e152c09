"""Keeping every row's label up to date, while reading as little of the rows as will do."""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from jfeat.kmeans.shortlists import Coded, Labelled
from jfeat.training import buffers
from jfeat.training.choice import Choice
from jfeat.training.marks import Marks
from jfeat.training.monitor import Tick
from jfeat.training.rows import HostRows
from jfeat.training.subsets import Subset

KEPT_CODES = 2**28  # bytes, or a quarter of the rows' own if those are in memory


class Labeller:
    """Searches the rows whose margins have worn thin, and settles those left in doubt."""

    def __init__(self, rows: HostRows) -> None:
        self.rows, self.marks = rows, Marks(rows.n)
        in_memory = sum(part.nbytes for part in rows.parts if type(part) is np.ndarray)
        self._room = max(KEPT_CODES, in_memory // 4)
        self._coding: Hashable = None
        self._codes: Coded | None = None

    def _kept_codes(self, choice: Choice) -> Coded | None:
        if choice.coding is None:
            return None
        if choice.coding != self._coding:
            self._coding, self._codes = choice.coding, None  # frees the old ones first
            self._codes = self._code_all(choice)
        return self._codes

    def _code_all(self, choice: Choice) -> Coded | None:
        every = Subset(self.rows)
        like = choice.code(every.batch(0)[0])
        if every.n * like.codes.shape[1] > self._room:
            return None
        kept = Coded(*(buffers.empty((every.n, a.shape[1]), a.dtype) for a in like))

        def keep(at: slice, found: Coded) -> None:
            kept.codes[at], kept.sizes[at] = found

        every.each(lambda index: choice.code(every.batch(index)[0]), keep)
        kept.codes.flags.writeable = False
        return kept

    def _noter(self, choice: Choice) -> Callable[[Any, Labelled], None]:
        return functools.partial(self.marks.note, travel=choice.travel)

    def _search(self, due: Subset, choice: Choice, tick: Tick) -> None:
        codes, held = self._kept_codes(choice), self.marks.shortlists if choice.recalls else None

        def find(index: int) -> Labelled:
            tick()
            coded, old = due.columns((codes, held), index)
            if not (choice.settle and choice.unsure):
                return choice.find(coded or choice.code(due.batch(index)[0]), old)
            x = due.batch(index)[0]
            return choice.settle(x, choice.find(coded or choice.code(x), old).candidates)

        due.each(find, self._noter(choice))

    def _settle(self, due: Subset, choice: Choice) -> None:
        def settle(index: int) -> Any:
            assert choice.settle
            return choice.settle(due.batch(index)[0], due.columns(self.marks.shortlists, index))

        due.each(settle, self._noter(choice))

    def _recheck(self, due: Subset, choice: Choice) -> None:
        def recheck(index: int) -> Labelled:
            assert choice.recheck
            return choice.recheck(np.asarray(due.batch(index)[0])[: due.count(index)])

        due.each(recheck, self._noter(choice))

    def update(self, choice: Choice, tick: Tick) -> None:
        marks, travel, due = self.marks, choice.travel, Subset(self.rows)
        if travel is not None and choice.safety < math.inf:
            due = Subset.where(self.rows, lambda at: ~(marks.safety(at, travel) > choice.safety))
        if choice.searches:
            self._search(due, choice, tick)
        if choice.recheck:
            doubtful, crowded = due.narrowed(marks.margins == 0), due.narrowed(marks.margins < 0)
            self._settle(doubtful, choice)
            self._recheck(crowded, choice)
        elif choice.settle and not choice.unsure:
            self._settle(due.narrowed(marks.margins <= 0) if choice.searches else due, choice)
        tick(self.rows.batches - due.batches * choice.searches)
