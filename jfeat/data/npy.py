"""`.npy` files that are read a piece at a time."""

import io
import math
import os
import shutil
import tempfile
from typing import IO, Any, NamedTuple

import ml_dtypes
import numpy as np

from jfeat import cache, outputs
from jfeat.errors import InputError, reason, require

HEADER = 2**14  # bytes; NumPy itself refuses a header of over 10,000


class Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fortran_order: bool
    offset: int


def header(head: bytes, size: int) -> Header:
    """From the first bytes of a file of `size` bytes."""
    file, formats = io.BytesIO(head), np.lib.format
    try:
        is_first = formats.read_magic(file) == (1, 0)
        read = formats.read_array_header_1_0 if is_first else formats.read_array_header_2_0
        shape, fortran_order, dtype = read(file)
    except Exception as error:  # it is parsed as Python
        raise InputError(
            f"it is no whole .npy ({reason(error)}); save it with numpy.save"
        ) from None
    require(not dtype.hasobject, "it holds pickled objects; save an array of numbers")
    require(
        min(shape, default=0) >= 0 and 0 <= math.prod(shape) * dtype.itemsize <= size - file.tell(),
        f"it is too short for its shape {shape}; copy it again",
    )
    require(dtype.itemsize, "it holds no values; save an array of numbers")
    dtype = np.dtype(ml_dtypes.bfloat16) if dtype == "V2" else dtype  # as NumPy saves it
    return Header(shape, dtype, fortran_order, file.tell())


def header_of(file: IO[bytes]) -> Header:
    file.seek(0)
    return header(file.read(HEADER), file.seek(0, os.SEEK_END))


def mapped(file: IO[bytes], known: Header | None = None) -> np.ndarray:
    """The array in a file, mapped into memory; through a copy, unless the file is a local one."""
    if not isinstance(getattr(file, "raw", None), io.FileIO):
        with tempfile.TemporaryFile(dir=cache.folder()) as copy:
            file.seek(0)
            shutil.copyfileobj(file, copy)
            return mapped(copy)
    shape, dtype, fortran_order, offset = known or header_of(file)
    if 0 in shape:
        return np.empty(shape, dtype)
    return np.memmap(file, dtype, "r", offset, shape, "F" if fortran_order else "C")


def write_header(file: IO[bytes], dtype: Any, shape: tuple[int, ...]) -> None:
    """Begin an `.npy` file, signed as jfeat's, whose rows follow one batch at a time."""
    text = str({"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape})
    file.write((outputs.NPY + text.encode()).ljust(outputs.NPY_HEADER - 1) + b"\n")
