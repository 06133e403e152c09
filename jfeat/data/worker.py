"""What a decoding process does. Each one imports this as it starts, so it imports little."""

import errno
import os
import signal
import warnings
import zlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from jfeat.data.images import Geometry, thumbnail
from jfeat.data.source import Item
from jfeat.errors import reason

# What is kept about an image: its thumbnail's upright height and width, a checksum and the grey
# levels from darkest to brightest; its own short and long side; and whether more frames follow.
FACTS = np.dtype(
    [
        ("shape", np.int32, 2),
        ("checksum", np.int64),
        ("contrast", np.uint8),
        ("sides", np.int32, 2),
        ("more", bool),
    ]
)

Decoded = list[tuple[int, tuple | str]]  # an image's number, with `FACTS` or why there are none


def begin() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the process that started this one
    warnings.simplefilter("ignore")  # about metadata that is not used


def decode_job(
    offset: int, job: Iterable[Item], geometry: Geometry, folder: Path, rows: Path
) -> Decoded:
    """Decode some images straight into their rows of the store."""
    canvas = np.zeros((geometry.short, geometry.long, geometry.channels), np.uint8)
    row_of = np.memmap(rows, np.int64, "r").view(np.ndarray)
    done: Decoded = []
    with open(folder / "pixels", "r+b", buffering=0) as file:
        for number, raw in job:
            try:
                if isinstance(raw, Exception):
                    raise raw
                pixels, sides, more = thumbnail(raw, geometry)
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
            facts = (h, w), zlib.crc32(canvas.data), pixels.max() - pixels.min(), sides, more
            done.append((offset + number, facts))
    return done
