"""Host arrays that a CPU device can use in place."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.lib.stride_tricks import as_strided

ALIGNMENT = 64  # bytes; XLA copies a host array that starts anywhere else


def empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    room = np.empty(size + ALIGNMENT, np.uint8)
    start = -room.ctypes.data % ALIGNMENT
    return room[start : start + size].view(dtype).reshape(shape)


def take(array: np.ndarray, at: np.ndarray) -> np.ndarray:
    """The rows `at`."""
    if not array.flags.c_contiguous:  # `np.take` would copy the whole array first
        return array[at]
    return np.take(array, at, 0, empty((len(at), *array.shape[1:]), array.dtype), "clip")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Window:
    """Rows that lie somewhere in an aligned flat array. NumPy's own arrays are seldom aligned,
    and copying them would cost more than a pass that skips most rows."""

    values: Any  # [(n + 1) * d] or so
    start: Any  # [1] int32: where the first row begins
    shape: tuple[int, int] = dataclasses.field(metadata={"static": True})

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    def take(self, at: Array, axis: int, mode: str) -> Array:
        """The rows `at`, as `Array.take` clips them."""
        assert (axis, mode) == (0, "clip")
        n, d = self.shape
        starts = self.start + jnp.minimum(at, n - 1) * d
        numbers = lax.GatherDimensionNumbers((1,), (), (0,))
        return lax.gather(self.values, starts[:, None], numbers, (d,), mode="promise_in_bounds")


def window(x: np.ndarray, dtype: Any, is_last: bool) -> Window:
    """`x` as `dtype`; in place, if it can be. `is_last` says that no row follows it in memory."""
    spare = ALIGNMENT // np.dtype(dtype).itemsize
    lead, length = x.ctypes.data % ALIGNMENT // x.itemsize, x.size + spare
    plain = x.dtype == dtype and x.flags.c_contiguous and x.flags.aligned
    # The flat array may overhang the rows, but only into a cache line that is known to exist.
    if plain and x.nbytes % ALIGNMENT == 0 and (lead or not is_last):
        bits = x.reshape(-1).view(f"u{x.itemsize}")
        first = as_strided(bits, (lead + 1,), (-x.itemsize,), writeable=False)[-1:]
        values = as_strided(first, (length,), (x.itemsize,), writeable=False).view(dtype)
        return Window(values, np.array([lead], np.int32), x.shape)
    values = empty((length,), dtype)
    with np.errstate(over="ignore"):  # the pass reports the row
        values[: x.size].reshape(x.shape)[:] = x
    return Window(values, np.zeros(1, np.int32), x.shape)
