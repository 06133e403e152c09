"""`.npy` files that are read a piece at a time."""

import os
from typing import IO, Any

import ml_dtypes
import numpy as np

from jfeat.errors import InputError


class NpyFile:
    """Like a memmap, but it holds no descriptor and no pages between reads, and never unpickles."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.filename = os.fspath(path)
        array = self.open()
        self.shape, self.dtype, self.ndim = array.shape, array.dtype, array.ndim

    def open(self) -> np.ndarray:
        try:
            array = np.lib.format.open_memmap(self.filename, mode="r")
        except (OSError, ValueError, EOFError) as error:
            raise InputError(
                f"cannot read {self.filename} ({error}); "
                "give an array of numbers saved by numpy.save"
            ) from error
        return array.view(ml_dtypes.bfloat16) if array.dtype == "V2" else array  # as NumPy saves it

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> np.ndarray:
        return np.asarray(self.open()[index])


def write_header(file: IO[bytes], dtype: Any, shape: tuple[int, ...]) -> None:
    """Begin an `.npy` file whose rows follow one batch at a time."""
    header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
