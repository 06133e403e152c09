"""Host arrays that a CPU device can use in place."""

import math
from typing import Any

import numpy as np

ALIGNMENT = 64  # bytes; XLA copies a host array that starts anywhere else


def empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    room = np.empty(size + ALIGNMENT, np.uint8)
    start = -room.ctypes.data % ALIGNMENT
    return room[start : start + size].view(dtype).reshape(shape)


def usable(x: np.ndarray, dtype: Any) -> bool:
    return x.dtype == dtype and x.flags.c_contiguous and x.ctypes.data % ALIGNMENT == 0


def take(array: np.ndarray, at: np.ndarray) -> np.ndarray:
    """The rows `at`."""
    if not array.flags.c_contiguous:  # `np.take` would copy the whole array first
        return array[at]
    return np.take(array, at, 0, empty((len(at), *array.shape[1:]), array.dtype), "clip")
