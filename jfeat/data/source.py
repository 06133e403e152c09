"""The one interface behind every kind of source."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from jfeat.data.images import reason
from jfeat.errors import InputError

# An image's number in its source, and something that `images.thumbnail` takes or the
# exception that stood in its way.
Item = tuple[int, Any]


class Source(NamedTuple):
    names: Sequence[str]  # one for each image
    stamp: str | None  # changes when the images do; None if that cannot be known
    # The images with these increasing numbers, in any order, as picklable jobs for the decoders.
    jobs: Callable[[Sequence[int]], Iterator[Iterable[Item]]]
    faults: Sequence[tuple[str, str]] = ()  # what could not even be listed, and why


def stamp_of(path: str) -> str:
    if "://" in path:
        from etils import epath

        remote = epath.Path(path).stat()
        return f"{remote.length}:{remote.mtime}"
    stat = os.stat(path)
    return f"{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}"


def in_jobs(items: Iterable[Item]) -> Iterator[list[Item]]:
    """Cut items into jobs of up to 256 images or about 8 MB."""
    job: list[Item] = []
    held = 0
    for item in items:
        job.append(item)
        match item[1]:
            case bytes() as raw:
                held += len(raw)
            case np.ndarray() as raw:
                held += raw.nbytes
            case Image.Image() as raw:
                held += 3 * raw.width * raw.height
            case str():  # a path; photographs are slow enough that small jobs balance better
                held += 2**16
        if len(job) == 256 or held >= 2**23:
            yield job
            job, held = [], 0
    if job:
        yield job


def attempt(read: Callable[[int], Any], numbers: Iterable[int]) -> Iterator[Item]:
    """Items from `read`; an image that it cannot give is skipped and named later."""
    for number in numbers:
        try:
            yield number, read(number)
        except Exception as error:
            yield number, InputError(reason(error))
