"""From overlapping windows to one box for each object. A square is (x, y, side)."""

import numpy as np
from scipy.spatial import KDTree

VOTES_FROM = 0.3  # the intersection over union at which a window supports another
SAME_OBJECT = 0.4  # the share of the smaller of two boxes that lies in the other
AT_ONCE = 2048  # windows whose supporters are held at once


def _shared(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    ends = np.minimum(a[..., :2] + a[..., 2:], b[..., :2] + b[..., 2:])
    sides = np.maximum(ends - np.maximum(a[..., :2], b[..., :2]), 0)
    return sides[..., 0] * sides[..., 1]


def _votes(squares: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each square, its supporters' weights by their overlap with it, and their weighted sum."""
    centres = squares[:, :2] + squares[:, 2:] / 2
    tree, totals = KDTree(centres), np.zeros((4, len(squares)))
    values = np.column_stack([np.ones(len(squares)), squares])
    octaves = np.floor(np.log2(squares[:, 2]))
    for octave in np.unique(octaves):
        own = np.flatnonzero(octaves == octave)
        for some in np.array_split(own, len(own) // AT_ONCE + 1):
            reach = 0.55 * squares[some, 2].max()  # no square farther off overlaps enough
            near = KDTree(centres[some]).sparse_distance_matrix(
                tree, reach, np.inf, output_type="ndarray"
            )
            a, b = squares[some[near["i"]]], squares[near["j"]]
            shared = _shared(a, b)
            overlap = shared / (a[:, 2] ** 2 + b[:, 2] ** 2 - shared)
            vote = overlap * (overlap > VOTES_FROM) * weights[near["j"]]
            for total, value in zip(totals, values[near["j"]].T, strict=True):
                total[some] = np.bincount(near["i"], vote * value, len(some))
    return totals[0], totals[1:].T


def merged(squares: np.ndarray, weights: np.ndarray, least: float) -> tuple[np.ndarray, np.ndarray]:
    """Boxes and their scores above `least`, best first, from squares [n, 3] with positive weights.

    An object excites many windows about it, and chance excites few. So a window scores the weights
    of all that overlap it, and moves to their mean. Of those on one object, the best remains.

    >>> found = merged(np.array([[0, 0, 10], [2, 0, 10], [50, 50, 10]]), np.ones(3), 1.2)
    >>> [a.round(1).tolist() for a in found]
    [[[0.8, 0.0, 10.0]], [1.7]]
    """
    scores, sums = _votes(squares, weights) if len(squares) else (weights, squares)
    left, kept = np.argsort(-scores, kind="stable")[: np.sum(scores > least)], []
    boxes = sums / scores[:, None]
    while len(left):
        kept.append(left[0])
        best, others = boxes[left[0]], boxes[left]
        left = left[_shared(others, best) <= SAME_OBJECT * np.minimum(others[:, 2], best[2]) ** 2]
    return boxes[kept], scores[kept]
