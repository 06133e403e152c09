"""Rows as people keep them: arrays, tensors, data frames, and files that are read in pieces."""

import contextlib
import json
import os
import shutil
import tempfile
import weakref
import zipfile
from collections.abc import Iterable
from typing import IO, Any

import ml_dtypes
import numpy as np

from jfeat import cache, storage
from jfeat.data import npy
from jfeat.data.copies import Copy
from jfeat.errors import InputError, reason, require

_TENSORS = {
    "F64": "f8",
    "F32": "f4",
    "F16": "f2",
    "BF16": ml_dtypes.bfloat16,
    "I8": "i1",
    "U8": "u1",
}
_TENSORS |= {"I16": "i2", "I32": "i4", "I64": "i8"}


def _squeezed(a: np.ndarray) -> np.ndarray:
    return a[:, 0] if a.ndim == 3 and a.shape[1] == 1 else a


def _chosen(names: Iterable[str], wanted: str, kind: str) -> str:
    names = list(names)
    require(names, f"it has no {kind}")
    wanted = wanted or (names[0] if len(names) == 1 else "")
    require(wanted in names, f"add # and the {kind} to use, one of: {', '.join(names[:20])}")
    return wanted


def _tensor(file: IO[bytes], wanted: str) -> np.ndarray:
    """Of a safetensors file. Its library would map all of the file for as long as it is open."""
    length = int.from_bytes(file.read(8), "little")
    entries = json.loads(file.read(min(length, 10**8)))
    entries.pop("__metadata__", None)
    entry = entries[_chosen(entries, wanted, "tensor")]
    require(entry["dtype"] in _TENSORS, f"it holds {entry['dtype']}; save floats or integers")
    start = 8 + length + entry["data_offsets"][0]
    return np.memmap(file, _TENSORS[entry["dtype"]], "r", start, tuple(entry["shape"]))


def _unzip(file: IO[bytes], wanted: str, copy: IO[bytes]) -> None:
    with zipfile.ZipFile(file) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        member = archive.getinfo(_chosen(names, wanted, "array") + ".npy")
        cache.require_room(member.file_size, "its rows")
        with archive.open(member) as stream:
            shutil.copyfileobj(stream, copy)


def _unpack_column(file: IO[bytes], wanted: str, copy: IO[bytes]) -> None:
    try:
        import pyarrow as pa
        import pyarrow.parquet
    except ImportError:
        raise InputError("install jfeat's parquet extra, or: pip install pyarrow") from None

    def holds_vectors(kind: Any) -> bool:
        inner = (
            kind.value_type if pa.types.is_nested(kind) and hasattr(kind, "value_type") else None
        )
        return inner is not None and (pa.types.is_floating(inner) or pa.types.is_integer(inner))

    table = pa.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
    columns = [field.name for field in table.schema_arrow if holds_vectors(field.type)]
    name, done, d = _chosen(columns, wanted, "column of vectors"), 0, 0
    require(n := table.metadata.num_rows, "it has no rows")
    for batch in table.iter_batches(4096, columns=[name]):
        vectors = batch.column(0)
        lengths = vectors.value_lengths().fill_null(-1).to_numpy()
        d = d or int(lengths[0])
        bad = (lengths != d) | (lengths < 1)
        require(not bad.any(), f"row {done + bad.argmax()} is empty or of another length; drop it")
        values = vectors.flatten()
        require(not values.null_count, f"a vector from row {done} on has a gap; drop it")
        rows = values.to_numpy()
        if not done:
            cache.require_room(n * d * rows.itemsize, "its rows")
            npy.write_header(copy, rows.dtype, (n, d))
        copy.write(rows.data)
        done += len(batch)


_UNPACKERS = {b"PK\3\4": _unzip, b"PAR1": _unpack_column}


class ArrayFile:
    """An array in an `.npy`, `.npz`, safetensors or Parquet file; FILE#NAME chooses among several.

    It is like a memmap, but holds no pages between reads, and never unpickles. What cannot be
    mapped is first unpacked into a nameless file in the cache. Of an object in a store, the rows
    that are read are kept there too.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.filename = self.path = os.path.expanduser(path)
        self._wanted = ""
        self._copy: IO[bytes] | None = None
        if "#" in self.path and not os.path.exists(self.path):
            self.path, _, self._wanted = self.path.rpartition("#")
        self._remote: Copy | None = None
        self._header: npy.Header | None = None  # of the unpacked copy
        array = self.open()
        self.shape, self.dtype, self.ndim = array.shape, array.dtype, array.ndim

    def _opened(self) -> contextlib.AbstractContextManager[IO[bytes]]:
        """The file, or a copy of the object that holds its header; of a packed one, everything."""
        if not storage.is_remote(self.path):
            return storage.open_file(self.path)
        if not self._remote:
            self._remote = remote = Copy(self.path)
            remote.fetch(0, npy.HEADER)
            head = os.pread(remote.file.fileno(), 8, 0)
            length = remote.size if head[:4] in _UNPACKERS else 8 + int.from_bytes(head, "little")
            remote.fetch(0, length if length <= remote.size else 0)
        return open(f"/proc/self/fd/{self._remote.file.fileno()}", "rb")

    def _mapped(self) -> np.ndarray:
        if self._copy:
            return npy.mapped(self._copy, self._header)
        with self._opened() as file:
            head = file.read(9)
            file.seek(0)
            if head[8:] == b"{" and not head.startswith((*_UNPACKERS, b"\x93NUMPY")):
                return _tensor(file, self._wanted)
            if not (unpack := _UNPACKERS.get(head[:4])):
                return npy.mapped(file)
            copy = tempfile.TemporaryFile(dir=cache.folder())  # noqa: SIM115
            weakref.finalize(self, copy.close)
            unpack(file, self._wanted, copy)
        copy.flush()
        self._copy, self._header, self._remote = copy, npy.header_of(copy), None
        return self._mapped()

    def open(self) -> np.ndarray:
        try:
            return _squeezed(self._mapped())
        except Exception as error:  # parsers raise many kinds
            raise InputError(f"cannot read {self.filename}: {reason(error)}") from None

    def __len__(self) -> int:
        return self.shape[0]

    def holding(self, rows: slice | np.ndarray) -> np.ndarray:
        """The whole array, of which only these rows are sure to have been fetched."""
        array: Any = self.open()
        if self._remote and array.size:
            width = array.nbytes // len(array)
            if not array.flags.c_contiguous:
                self._remote.fetch(0, self._remote.size)
            elif isinstance(rows, slice):
                start, stop, _ = rows.indices(len(array))
                self._remote.fetch(array.offset + start * width, max(stop - start, 0) * width)
            else:
                self._remote.fetch(array.offset + rows.astype(np.int64) * width, width)
        return np.asarray(array)

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self.holding(rows)[rows]


def array_of(x: Any) -> np.ndarray:
    """Rows that are in memory, without a copy if they lie on the host as one array."""
    require(not hasattr(x, "tocsr"), "the rows are a sparse matrix; give x.toarray(), or a file")
    if hasattr(x, "detach"):  # a torch tensor
        x = x.detach().cpu()
        if str(x.dtype) == "torch.bfloat16":
            x = x.float()
    try:
        a = np.asanyarray(x)
        if a.dtype == object and a.ndim:  # a frame of mixed types, or a column of vectors
            a = np.array(a.tolist(), np.float64 if np.ndim(a.flat[0]) == 0 else None)
    except (ValueError, TypeError, IndexError) as error:
        raise InputError(
            f"the rows are no table of numbers ({reason(error)}); give [n, d]"
        ) from None
    return _squeezed(a)


def parts_of(x: Any) -> list[Any]:
    """Arrays and `ArrayFile`s, from one or a list of the things that hold rows."""

    def is_path(item: Any) -> bool:
        return isinstance(item, str | os.PathLike)

    several = isinstance(x, list | tuple) and len(x) > 0
    several = several and all(is_path(item) or getattr(item, "ndim", 0) >= 2 for item in x)
    return [ArrayFile(p) if is_path(p) else array_of(p) for p in (x if several else [x])]
