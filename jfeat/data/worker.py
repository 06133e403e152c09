"""What a decoding process does. Each one imports this as it starts, so it imports little."""

import errno
import os
import warnings
import zlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from jfeat.data.images import Geometry, reason, thumbnail
from jfeat.data.source import Item

# An image's number, with its (h, w, checksum, whether it grew) or why it could not be used.
Decoded = list[tuple[int, tuple[int, int, int, bool] | str]]


def decode_job(offset: int, job: Iterable[Item], geometry: Geometry, folder: Path) -> Decoded:
    """Decode some images straight into their rows of the store."""
    warnings.filterwarnings("ignore", module="PIL")  # about metadata that is not used
    canvas = np.zeros((geometry.short, geometry.long, geometry.channels), np.uint8)
    row_of = np.memmap(folder / "rows", np.int64, "r").view(np.ndarray)
    done: Decoded = []
    with open(folder / "pixels", "r+b", buffering=0) as file:
        for number, raw in job:
            try:
                if isinstance(raw, Exception):
                    raise raw
                pixels, grew = thumbnail(raw, geometry)
            except Exception as error:  # decoders raise many kinds
                done.append((offset + number, reason(error)))
                continue
            h, w = pixels.shape[:2]
            canvas[:] = 0
            lying = pixels if h <= w else pixels.swapaxes(0, 1)
            canvas[: min(h, w), : max(h, w)] = np.atleast_3d(lying)
            at = int(row_of[offset + number]) * canvas.nbytes
            if os.pwrite(file.fileno(), canvas.data, at) < canvas.nbytes:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), file.name)
            done.append((offset + number, (h, w, zlib.crc32(canvas.data), grew)))
    return done
