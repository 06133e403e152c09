"""What rows remember of their last search, so that a pass can skip those unlikely to change."""

from typing import Any

import numpy as np

from jfeat.kmeans.shortlists import LENGTH, Labelled


class Marks:
    """A label, and perhaps a shortlist and a margin, for each of `n` rows, on the host.

    `travel` [k] is how far each centroid has moved since the fit began.
    """

    def __init__(self, n: int) -> None:
        self.labels = np.zeros(n, np.int32)
        self.shortlists = np.zeros((n, LENGTH), np.int32)  # zeros take no memory until written
        self.margins, self._since = np.zeros((2, n), np.float32)

    def note(self, at: Any, found: Labelled, travel: np.ndarray | None) -> None:
        """Record what was found for the rows `at`. A lone label may fill a whole shortlist."""
        self.labels[at] = found.candidates[:, 0]
        if found.candidates.shape[1] == 1 and travel is None:
            return
        candidates = np.broadcast_to(found.candidates, (len(found.candidates), LENGTH))
        _whole(self.shortlists)[at] = _whole(np.ascontiguousarray(candidates))
        if travel is not None:
            self.margins[at] = 0 if found.margins is None else found.margins
            self._since[at] = _of_both(travel, candidates)

    def safety(self, at: slice, travel: np.ndarray) -> np.ndarray:
        """Each row's margin, as a multiple of its two best centroids' travel since then."""
        moved = _of_both(travel, self.shortlists[at]) - self._since[at]
        with np.errstate(divide="ignore", over="ignore"):
            return (self.margins[at] + 1e-30) / moved


def _whole(rows: np.ndarray) -> np.ndarray:
    """Each row as one value, which NumPy scatters several times faster."""
    return rows.view(f"V{rows.shape[1] * rows.itemsize}")[:, 0]


def _of_both(travel: np.ndarray, shortlists: np.ndarray) -> np.ndarray:
    return travel.take(shortlists[:, 0]) + travel.take(shortlists[:, 1])
