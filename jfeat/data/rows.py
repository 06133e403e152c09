"""Rows that a learner passes over again and again, in equal batches sharded over the mesh."""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding

from jfeat import storage
from jfeat.arrays import (
    LARGEST,
    ceil_div,
    outgrows_float32,
    pad_rows,
    power_above,
    round_up,
    take_rows,
)
from jfeat.data import buffers
from jfeat.data.matrices import ArrayFile, parts_of
from jfeat.devices import batch_rows
from jfeat.errors import InputError, require
from jfeat.parallel import hosts
from jfeat.parallel import mesh as meshes
from jfeat.parallel.mesh import BY_DATA, DATA, WHOLE

Batch = tuple[Any, Array]  # rows [size, d] or a `Window` on them, and weights; padding weighs 0
Sample = tuple[np.ndarray, np.ndarray]  # float32 rows and their positive weights, on the host

SPARE_BYTES = 2**28  # on a CPU, for what a fit works out from rows
SMALL_BYTES = 2**24  # of batches that a CPU keeps; larger ones cost little to hand over again
_SENT_AS_IS = {np.dtype(kind) for kind in (np.float32, np.float16, jnp.bfloat16, np.uint8, np.int8)}


class Rows(abc.ABC):
    """`n` rows of `d` values, as `batches` batches with `size` rows on each data shard."""

    def __init__(
        self, mesh: Mesh, n: int, d: int, size: int, batches: int, cache_bytes: int
    ) -> None:
        self.mesh, self.n, self.d, self.size, self.batches = mesh, n, d, size, batches
        self._cache_bytes = cache_bytes
        self._cache: dict[int, Batch] = {}

    @property
    def spare_bytes(self) -> int:
        """What a fit may keep of these rows on each device, such as their int8 codes."""
        return SPARE_BYTES if meshes.is_cpu(self.mesh) else meshes.device_bytes(self.mesh) // 8

    @abc.abstractmethod
    def _make(self, index: int) -> Batch: ...

    @abc.abstractmethod
    def sample(self, rng: np.random.Generator, count: int) -> Sample:
        """Up to `count` rows at random, which are the same on any mesh."""

    def batch(self, index: int) -> Batch:
        """The first batches stay on the devices, up to `cache_bytes` on each."""
        batch = self._cache.get(index) or self._make(index)
        if index < self._cached_batches(batch):
            self._cache[index] = batch
        return batch

    def _cached_batches(self, like: Batch) -> int:
        return self._cache_bytes and self._cache_bytes * self.mesh.shape[DATA] // like[0].nbytes

    def complain(self) -> InputError:
        """Say why a pass gave a result that is not finite."""
        return InputError("the rows hold NaN or values too large for float32")


class Indexed(Rows):
    """Rows that can be read by number."""

    weights: np.ndarray | None
    shift: np.ndarray | None = None  # float64, taken off every row as it is read

    @abc.abstractmethod
    def take(self, at: np.ndarray) -> np.ndarray:
        """The float32 rows with these increasing numbers."""

    def numbers(self, index: int) -> np.ndarray:
        """Of the rows in a batch, over all shards. Padding and repeats have the number `n`."""
        size = self.size * self.mesh.shape[DATA]
        return np.minimum(np.arange(index * size, (index + 1) * size), self.n)

    def weigh(self, at: np.ndarray) -> np.ndarray:
        return np.ones(len(at), np.float32) if self.weights is None else self.weights[at]

    def sample(self, rng: np.random.Generator, count: int) -> Sample:
        live = None if self.weights is None else np.flatnonzero(self.weights)
        total = self.n if live is None else len(live)
        at = np.sort(rng.choice(total, min(count, total), replace=False))
        at = at if live is None else live[at]
        return self.take(at), self.weigh(at)

    def name(self, row: int) -> str:
        return f"row {row}"

    def complain(self) -> InputError:
        for start in range(0, self.n, step := max(2**22 // self.d, 1)):
            rows = self.take(np.arange(start, min(start + step, self.n)))
            if (bad := ~(np.abs(rows) <= LARGEST).all(axis=1)).any():
                fault = (
                    "NaN" if np.isnan(rows[bad.argmax()]).any() else f"a value beyond {LARGEST:g}"
                )
                return InputError(
                    f"{self.name(start + int(bad.argmax()))} holds {fault}; mend or drop it"
                )
        return super().complain()


def _checked_weights(weights: Any, n: int) -> np.ndarray | None:
    if weights is None:
        return None
    weights = np.asarray(weights, np.float64)
    require(
        weights.shape == (n,), f"the weights are {weights.shape}; give one for each of {n} rows"
    )
    bad = ~np.isfinite(weights) | (weights < 0)
    require(
        not bad.any(), f"weight {bad.argmax()} is {weights[bad.argmax()]}; use finite weights >= 0"
    )
    require(weights.any(), "all weights are 0; give some rows a positive weight")
    return (weights / weights.max()).astype(np.float32)


def _check_matrix(x: Any, name: str) -> None:
    require(
        len(x.shape) == 2 and x.shape[1], f"{name} has shape {x.shape}; reshape it to [rows, d]"
    )
    real = jnp.issubdtype(x.dtype, jnp.floating) or np.dtype(x.dtype).kind in "iub"
    require(real, f"{name} holds {x.dtype}; convert it to floats or integers")


def _gather(part: Any, at: np.ndarray) -> list[np.ndarray]:
    """The rows `at` of an array, or of a file, which is mapped a window at a time."""
    if not isinstance(part, ArrayFile):
        return [buffers.take(np.asarray(part), at)]
    windows = at * (part.shape[1] * part.dtype.itemsize) // 2**27
    return [
        buffers.take(part.holding(some), some)
        for some in np.split(at, np.flatnonzero(np.diff(windows)) + 1)
    ]


class HostRows(Indexed):
    """NumPy arrays, memmaps or files, one after another. Each process reads only its own rows."""

    def __init__(self, mesh: Mesh, parts: Sequence[Any], weights: Any = None) -> None:
        self.parts = parts
        self.names = [
            str(getattr(p, "filename", None) or f"array {i}") for i, p in enumerate(parts)
        ]
        for part, name in zip(parts, self.names, strict=True):
            _check_matrix(part, name)
            require(
                part.shape[1] == parts[0].shape[1],
                f"{name} has {part.shape[1]} columns but {self.names[0]} has {parts[0].shape[1]}",
            )
        self.starts = np.cumsum([0, *(part.shape[0] for part in parts)])
        n, d = int(self.starts[-1]), parts[0].shape[1]
        require(n, f"there are no rows: {self.names[0]} has shape {parts[0].shape}")
        self.weights = _checked_weights(weights, n)
        self.given = {np.dtype(part.dtype) for part in parts}
        self.outgrows_float32 = any(map(outgrows_float32, parts))
        cpu, share = meshes.is_cpu(mesh), ceil_div(n, mesh.shape[DATA])
        batches = ceil_div(share, batch_rows(d))
        few = share * d <= 2**21 and share <= 2**15  # then like sizes share a program
        batches = round_up(batches, 2) if cpu and not few else batches  # side by side
        size = power_above(share) if few else round_up(ceil_div(share, batches), 64)
        size = min(size, batch_rows(d))
        batches = ceil_div(n, size * mesh.shape[DATA])
        room = SMALL_BYTES if cpu else meshes.device_bytes(mesh) // 2
        super().__init__(mesh, n, d, size, batches, room)

    @property
    def spare_bytes(self) -> int:
        """Rows that are in memory may take a third as much again."""
        held = sum(part.nbytes for part in self.parts if type(part) is np.ndarray)
        return max(super().spare_bytes, meshes.is_cpu(self.mesh) * held // 3 // self.mesh.size)

    def _join(self, pieces: list[np.ndarray], dtype: Any, length: int) -> np.ndarray:
        """The pieces, then zeros up to `length` rows."""
        if self.shift is not None:
            pieces = [piece - self.shift for piece in pieces]
        out, filled = buffers.empty((length, self.d), dtype), sum(map(len, pieces))
        out[filled:] = 0
        if pieces:
            with np.errstate(over="ignore"):  # the pass reports the row
                np.concatenate(pieces, out=out[:filled], casting="unsafe")
        return out

    def between(self, start: int, stop: int) -> list[np.ndarray]:
        """These rows as they were given, in a piece for each part."""
        first, last = np.searchsorted(self.starts[1:], [start, stop - 1], side="right")
        return [
            np.asarray(self.parts[i][max(start - self.starts[i], 0) : stop - self.starts[i]])
            for i in range(first, last + 1)
        ]

    def numbers(self, index: int) -> np.ndarray:
        shards = self.mesh.shape[DATA]
        numbers = np.full((shards, self.size), self.n)
        for shard, own in enumerate(numbers):
            start = (index * shards + shard) * self.size
            new = np.arange(start, stop := min(start + self.size, self.n))
            own[new - max(stop - self.size, 0)] = new  # where `_read` puts them
        return numbers.ravel()

    def _read(self, start: int) -> tuple[Any, np.ndarray]:
        """A shard's batch. The last overlaps the one before, where its rows weigh 0."""
        stop = min(start + self.size, self.n)
        first = max(stop - self.size, 0)
        weights = (
            np.ones(stop - first, np.float32)
            if self.weights is None
            else self.weights[first:stop].copy()
        )
        weights[: start - first] = 0
        as_is = len(self.given) == 1 and self.given <= _SENT_AS_IS and self.shift is None
        dtype, pieces = next(iter(self.given)) if as_is else np.float32, self.between(first, stop)
        x, is_last = pieces[0], stop + 64 > self.starts[np.searchsorted(self.starts, stop)]
        if len(x) < self.size or self.shift is not None or not meshes.is_cpu(self.mesh):
            x, is_last = self._join(pieces, dtype, self.size), True
        sent = buffers.window(x, dtype, is_last) if meshes.is_cpu(self.mesh) else x
        return sent, meshes.padded(weights, self.size)

    def _pieces(self, at: np.ndarray) -> list[np.ndarray]:
        groups = np.split(at, np.searchsorted(at, self.starts[1:-1]))
        found = (_gather(self.parts[i], g - self.starts[i]) for i, g in enumerate(groups) if len(g))
        return [piece for pieces in found for piece in pieces]

    def _make(self, index: int) -> Batch:
        first = index * self.mesh.shape[DATA]
        return meshes.shard_rows(self.mesh, lambda shard: self._read((first + shard) * self.size))

    def take(self, at: np.ndarray) -> np.ndarray:
        if not (self.mesh.is_multi_process and any(map(storage.is_remote, self.names))):
            return self._join(self._pieces(at), np.float32, len(at))
        readers = np.array([line[0].process_index for line in self.mesh.devices])
        readers = readers[at // self.size % len(readers)]  # the hosts that fetch these rows anyway
        own = at[readers == jax.process_index()]
        rows = np.empty((len(at), self.d), np.float32)
        sent = self._join(self._pieces(own), np.float32, len(own)).tobytes()
        for host, data in enumerate(hosts.collect_bytes(sent)):
            rows[readers == host] = np.frombuffer(data, np.float32).reshape(-1, self.d)
        return rows

    def name(self, row: int) -> str:
        part = int(np.searchsorted(self.starts, row, side="right")) - 1
        plain = self.names == ["array 0"]
        return f"row {row}" if plain else f"row {row - self.starts[part]} of {self.names[part]}"


class DeviceRows(Indexed):
    """An array that is already on devices, perhaps of several hosts. It is one batch."""

    def __init__(self, mesh: Mesh, x: Array, weights: Any = None) -> None:
        _check_matrix(x, "the array")
        require(len(x), f"there are no rows: the array has shape {x.shape}")
        n, shards = len(x), mesh.shape[DATA]
        if isinstance(weights, Array):
            weights = meshes.to_host(mesh, meshes.replicate(mesh, weights))
        self.weights = _checked_weights(weights, n)
        super().__init__(mesh, n, x.shape[1], ceil_div(n, shards), 1, 0)
        padded, sharding = round_up(n, shards), NamedSharding(mesh, BY_DATA)
        self._x = jax.device_put(pad_rows(x, padded), sharding)
        if self.weights is None:
            self._weights = (jnp.arange(padded, device=sharding) < n).astype(jnp.float32)
        else:
            self._weights = meshes.deal(mesh, self.weights, self.size)

    def _make(self, index: int) -> Batch:
        return self._x, self._weights

    def take(self, at: np.ndarray) -> np.ndarray:
        at = meshes.replicate(self.mesh, at.astype(np.int32))
        return np.asarray(_taker(self.mesh)(self._x, at))


@functools.cache
def _taker(mesh: Mesh) -> Callable[[Array, Array], Array]:
    return meshes.spread(mesh, lambda x, at: take_rows(x, at, DATA), (BY_DATA, WHOLE), WHOLE)


def rows_of(x: Any, weights: Any, mesh: Mesh) -> Indexed:
    """Rows from a JAX array, or from whatever `parts_of` takes."""
    require(not isinstance(x, jax.core.Tracer), "this fit does I/O; under jit, use kmeans.lloyd")
    if isinstance(x, Array):
        x = x[:, 0] if x.ndim == 3 and x.shape[1] == 1 else x
        if x.is_fully_addressable and len(x.devices()) == 1 and meshes.is_cpu(mesh):
            return HostRows(mesh, [np.asarray(x)], weights)  # no copy
        return DeviceRows(mesh, x, weights)

    return HostRows(mesh, parts_of(x), weights)
