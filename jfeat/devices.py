"""What tile sizes follow. Nothing here changes a result beyond rounding."""

import contextlib
import contextvars
import functools
from collections.abc import Iterator
from pathlib import Path

import jax

from jfeat.arrays import power_of_two

UNKNOWN = 2**33  # bytes that an accelerator is taken to have, if its allocator does not say

_shared: list[int] = []
_assumed: contextvars.ContextVar[int | None] = contextvars.ContextVar("accelerator", default=None)


def on_cpu() -> bool:
    """Whether tiles should fit a cache rather than fill an accelerator."""
    return _assumed.get() is None and jax.default_backend() == "cpu"


@functools.cache
def has_bfloat16() -> bool:
    """Whether the devices multiply in it. On a CPU that does not, float32 is twice as fast."""
    described = Path("/proc/cpuinfo")
    on_host = jax.default_backend() == "cpu"
    return not on_host or (described.exists() and "bf16" in described.read_text())


@functools.cache
def cores() -> int:
    """Those that this process may use."""
    import joblib

    return joblib.cpu_count()


def host_memory(
    groups: Path = Path("/sys/fs/cgroup"), own: Path = Path("/proc/self/cgroup")
) -> int:
    """The host's, or the least that a control group around this process allows."""
    import psutil

    limits = [psutil.virtual_memory().total]
    for line in own.read_text().splitlines() if own.exists() else ():
        _, kind, path = line.split(":", 2)
        name = "memory.limit_in_bytes" if kind else "memory.max"  # versions 1 and 2
        for group in (Path(path), *Path(path).parents):
            with contextlib.suppress(OSError, ValueError):  # there is none, or it is "max"
                limits.append(int((groups / kind / group.relative_to("/") / name).read_text()))
    return min(limits)


@functools.cache
def _own_memory() -> int:
    if jax.default_backend() == "cpu":
        return host_memory() // jax.local_device_count()
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit") or UNKNOWN


def memory() -> int:
    """The bytes that one device can use. CPU devices share the host's."""
    return min([_own_memory(), *_shared])


def share_memory(least: int) -> None:
    """Count on no more than another host's devices have."""
    _shared.append(least)


def tile_values() -> int:
    """How many values an accelerator works on at once: a power of two that suits its memory."""
    return 2 ** min((_assumed.get() or memory()).bit_length() - 6, 30)


def cache_rows(d: int, least: int = 16) -> int:
    """Rows of `d` values to take through a few elementwise steps at once.

    XLA would share a larger tile among a CPU's cores, which costs more than it saves.
    """
    return power_of_two(max((2**16 if on_cpu() else tile_values() // 4) // d, least))


def batch_rows(d: int) -> int:
    """Rows that are worth a call of their own, and that a device has room to work on."""
    values, rows = (2**25, 2**17) if on_cpu() else (tile_values() // 4, 2**24)
    return power_of_two(min(max(values // d, 1024), rows))


@contextlib.contextmanager
def assume_accelerator(memory: int | None) -> Iterator[None]:
    """Trace for an accelerator with this many bytes, which need not exist."""
    token = _assumed.set(memory)
    try:
        yield
    finally:
        _assumed.reset(token)
