"""The one interface behind every kind of source."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import Image

from jfeat.errors import InputError, reason

# An image's number in its source, and something that `images.thumbnail` takes or the
# exception that stood in its way.
Item = tuple[int, Any]
Opener = Callable[[], AbstractContextManager[IO[bytes]]]
Read = Callable[
    [IO[bytes], Sequence[int]], Iterator[Item]
]  # a file's images, by increasing numbers
Share = Callable[[Sequence[int]], Iterable[tuple[Read, Sequence[int]]]]

JOB = 256  # images, at most


class Source(NamedTuple):
    names: Sequence[str]  # one for each image
    stamp: str | None  # changes when the images do; None if that cannot be known
    # The images with these increasing numbers, in any order, as picklable jobs for the decoders.
    jobs: Callable[[Sequence[int]], Iterator[Iterable[Item]]]
    classes: Callable[[], list[str | None]] | None = None  # if its images carry labels
    reader: int = -1  # as in `Found`


class Entry(NamedTuple):
    """A file of a folder or an archive."""

    name: str
    key: Any  # by which its container finds it again
    size: int
    head: bytes | Exception  # its first bytes, or why there are none
    open: Opener  # as a file that can seek, while the listing is at this entry
    stamp: str = ""


class Contents(NamedTuple):
    """The images in a file that holds several."""

    names: list[str]  # each to follow the file's own
    read: Read
    share: Share | None = None  # cuts reading into picklable pieces that decoders do for themselves


def _whole(read: Read, numbers: Sequence[int]) -> list[tuple[Read, Sequence[int]]]:
    return [(read, numbers)]


def at_once(read: Read) -> Share:
    return functools.partial(_whole, read)


class Found(NamedTuple):
    """An entry that is an image, or that has `contents`."""

    name: str
    key: Any
    stamp: str
    contents: Contents | None = None
    shape: tuple[int, ...] = ()  # if it is an array
    fault: str | None = None  # a bad image keeps its number, as if decoding had found it out
    reader: int = -1  # the one host that may read it, if hosts share the fetching

    @property
    def count(self) -> int:  # type: ignore[override]
        return len(self.contents.names) if self.contents else 1

    @property
    def names(self) -> list[str]:
        return [self.name + own for own in self.contents.names] if self.contents else [self.name]


class Reading:
    """Some of a file's images. If the file fails, so do those that it has not yet given."""

    def __init__(self, opener: Opener, read: Read, numbers: Sequence[int]) -> None:
        self._open, self._read, self._numbers = opener, read, numbers

    def __iter__(self) -> Iterator[Item]:
        left, fault = set(self._numbers), "the file ends before this image"
        try:
            with self._open() as file:
                for number, raw in self._read(file, self._numbers):
                    left.discard(number)
                    yield number, raw
        except Exception as error:  # readers raise many kinds
            fault = reason(error)
        yield from ((number, InputError(fault)) for number in sorted(left))


def in_jobs(items: Iterable[Item]) -> Iterator[list[Item]]:
    """Cut items into jobs of up to `JOB` images or about 8 MB."""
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
        if len(job) == JOB or held >= 2**23:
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
