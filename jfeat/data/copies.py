"""A local copy of an object in a store, of which only the parts that are read get fetched."""

import os
import tempfile
import threading
import weakref
from typing import Any

import numpy as np

from jfeat import cache, storage
from jfeat.arrays import ceil_div

BLOCK = 2**18  # bytes
RUN, AT_ONCE = 32, 16  # blocks in a request, at most, and requests that wait side by side


class Copy:
    def __init__(self, path: str) -> None:
        self._store, self._inner = storage.store_of(path)
        self._store.invalidate_cache()
        self.size = self._store.size(self._inner)
        self.file = tempfile.TemporaryFile(dir=cache.folder())  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        self.file.truncate(self.size)
        self._held, self._lock = np.zeros(ceil_div(self.size, BLOCK), bool), threading.Lock()

    def fetch(self, starts: np.ndarray | int, length: int) -> None:
        """Have the file hold `length` bytes from each of `starts` on."""
        count = len(self._held)
        at: Any = np.atleast_1d(starts)
        opened: Any = np.bincount((at // BLOCK).clip(0, count), minlength=count + 1)
        closed: Any = np.bincount(
            ((at + length - 1) // BLOCK + 1).clip(0, count), minlength=count + 1
        )
        wanted = (opened - closed).cumsum()[:-1] > 0
        with self._lock:
            blocks: Any = np.flatnonzero(wanted & ~self._held)
            if not len(blocks):
                return
            cache.require_room(len(blocks) * BLOCK, "the rows")
            breaks = (blocks[1:] - blocks[:-1] > 1) | (blocks[1:] % RUN == 0)
            runs: Any = np.split(blocks, breaks.nonzero()[0] + 1)
            for some in (runs[i : i + AT_ONCE] for i in range(0, len(runs), AT_ONCE)):
                firsts = [int(run[0]) * BLOCK for run in some]
                ends = [min(int(run[-1] + 1) * BLOCK, self.size) for run in some]
                found = self._store.cat_ranges([self._inner] * len(some), firsts, ends)
                for first, end, data in zip(firsts, ends, found, strict=True):
                    if isinstance(data, Exception):
                        raise data
                    if os.pwrite(self.file.fileno(), data, first) != end - first:
                        raise OSError(f"{self._inner} has shrunk, or {cache.folder()} is full")
            self._held[blocks] = True
