"""What tile sizes follow. Nothing here changes a result beyond rounding."""

import contextlib
import contextvars
from collections.abc import Iterator

import jax

from jfeat.arrays import power_of_two

_assumed: contextvars.ContextVar[int | None] = contextvars.ContextVar("accelerator", default=None)


def on_cpu() -> bool:
    """Whether tiles should fit a cache rather than fill an accelerator."""
    return _assumed.get() is None and jax.default_backend() == "cpu"


def tile_values() -> int:
    """How many values an accelerator works on at once: a power of two that suits its memory."""
    memory = _assumed.get() or jax.local_devices()[0].memory_stats()["bytes_limit"]
    return 2 ** min(memory.bit_length() - 6, 30)


def cache_rows(d: int, least: int = 16) -> int:
    """Rows of `d` values to take through a few elementwise steps at once."""
    return power_of_two(max((2**18 if on_cpu() else tile_values() // 4) // d, least))


def batch_rows(d: int) -> int:
    """Rows that are worth a call of their own, and that a device has room to work on."""
    values, rows = (2**25, 2**20) if on_cpu() else (tile_values() // 4, 2**24)
    return power_of_two(min(max(values // d, 1024), rows))


@contextlib.contextmanager
def assume_accelerator(memory: int) -> Iterator[None]:
    """Trace for an accelerator with this many bytes, which need not exist."""
    token = _assumed.set(memory)
    try:
        yield
    finally:
        _assumed.reset(token)
