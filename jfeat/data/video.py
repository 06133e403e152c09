"""Frames of a video, through PyAV."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np

from jfeat.data import pixels
from jfeat.data.source import Contents, Item, at_once
from jfeat.errors import InputError, require


def _container(file: IO[bytes]) -> Any:
    try:
        import av
    except ImportError:
        raise InputError("it is a video; install jfeat's video extra, or: pip install av") from None
    # A playlist posing as a video must not lead to other files or hosts.
    formats = "mov,matroska,avi,mpeg,mpegts,asf"
    file.seek(0)
    return av.open(file, "r", container_options={"format_whitelist": formats})


def _read(places: Sequence[int], file: IO[bytes], numbers: Sequence[int]) -> Iterator[Item]:
    left = {places[number]: number for number in numbers}
    with _container(file) as container:
        for place, frame in enumerate(container.decode(video=0)):
            if place in left:
                width = round(frame.width * (container.streams.video[0].sample_aspect_ratio or 1))
                pixels.check_size(width, frame.height)
                values = frame.to_ndarray(format="rgb24", width=width)
                yield left.pop(place), np.rot90(values, round(frame.rotation / 90))
            if not left:
                break


def frames(file: IO[bytes], rate: float) -> Contents:
    """The first frame in each 1 / `rate` of a second. Packets are counted: headers may lie."""
    with _container(file) as container:
        require(container.streams.video, "it holds no video stream")
        stream = container.streams.video[0]
        stamps = [p.pts for p in container.demux(stream) if p.size and not p.is_discard]
        if None in stamps:
            times = [i / (stream.guessed_rate or 25) for i in range(len(stamps))]
        else:
            times = [stamp * stream.time_base for stamp in sorted(stamps)]
    require(times, "it holds no frames")
    firsts: dict[int, int] = {}
    for place, time in enumerate(times):
        firsts.setdefault(math.floor((time - times[0]) * rate + 1e-6), place)
    places = list(firsts.values())
    names = [f"@{float(times[place] - times[0]):.3f}s" for place in places]
    read = functools.partial(_read, places)
    return Contents(names, read, at_once(read))
