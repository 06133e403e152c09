"""Frames of a video, through PyAV."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from jfeat.data.images import reason
from jfeat.data.source import Item, Source, stamp_of
from jfeat.errors import InputError, require

SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".mts", ".wmv")


def _container(path: str) -> Any:
    try:
        import av
    except ImportError:
        raise InputError(
            f"{path} is a video; install jfeat's video extra, or: pip install av"
        ) from None
    # A playlist posing as a video must not lead to other files or hosts.
    formats = "mov,matroska,avi,mpeg,mpegts,asf"
    return av.open(f"file:{path}", container_options={"format_whitelist": formats})


@dataclasses.dataclass
class _Frames:
    """A job that decodes one video where it runs."""

    path: str
    wanted: dict[int, int]  # from a frame's place in the video to its number in the source

    def __iter__(self) -> Iterator[Item]:
        left, fault = dict(self.wanted), "the video ends before this frame"
        try:
            with _container(self.path) as container:
                for place, frame in enumerate(container.decode(video=0)):
                    if place in left:
                        aspect = container.streams.video[0].sample_aspect_ratio or 1
                        pixels = frame.to_ndarray(format="rgb24", width=round(frame.width * aspect))
                        yield left.pop(place), np.rot90(pixels, round(frame.rotation / 90))
                    if not left:
                        break
        except Exception as error:  # FFmpeg's errors are of many kinds
            fault = reason(error)
        yield from ((number, InputError(fault)) for number in left.values())


def video(path: str, rate: float) -> Source:
    """The first frame in each 1 / `rate` of a second. Packets are counted: headers may lie."""
    require(rate > 0, f"the frame rate is {rate}; choose a positive one")
    try:
        with _container(path) as container:
            require(container.streams.video, f"{path} holds no video stream")
            stream = container.streams.video[0]
            stamps = [p.pts for p in container.demux(stream) if p.size and not p.is_discard]
            if None in stamps:
                times = [i / (stream.guessed_rate or 25) for i in range(len(stamps))]
            else:
                times = [stamp * stream.time_base for stamp in sorted(stamps)]
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"cannot read {path} as a video: {reason(error)}") from error
    firsts: dict[int, int] = {}
    for place, time in enumerate(times):
        firsts.setdefault(math.floor((time - times[0]) * rate + 1e-6), place)
    places = list(firsts.values())
    return Source(
        [f"{path}@{float(times[place] - times[0]):.3f}s" for place in places],
        f"{stamp_of(path)}:{rate}",
        lambda numbers: iter([_Frames(path, {places[i]: i for i in numbers})]),
    )
