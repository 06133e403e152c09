"""The files of a folder on a disk."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator, Sequence
from typing import Any

from jfeat import storage
from jfeat.data import kinds
from jfeat.data.account import Account
from jfeat.data.source import Entry, Item, Source, in_jobs
from jfeat.errors import InputError, reason

_AHEAD = 16  # files that are requested at once
_HEADS = 64  # and first bytes


def _walk(folder: str, account: Account) -> list[str]:
    """Every visible file below a folder, sorted. Links are followed, each folder once."""
    found, seen = [], {os.path.realpath(folder)}

    def complain(error: OSError) -> None:
        account.unused[error.filename] = reason(error)

    for root, folders, names in os.walk(folder, onerror=complain, followlinks=True):
        fresh = []
        for name in sorted(folders):
            real = os.path.realpath(os.path.join(root, name))
            if not kinds.hidden(name) and real not in seen:
                seen.add(real)
                fresh.append(name)
        visible = [os.path.join(root, name) for name in names if not kinds.hidden(name)]
        account.side += len(folders) + len(names) - len(fresh) - len(visible)
        folders[:] = fresh
        found += visible
    return sorted(found)


def stamp_of(path: str) -> str:
    """Changes when the file does."""
    if storage.is_remote(path):
        store, inner = storage.store_of(path)
        return remote_stamp(store.info(inner))
    return _local_stamp(os.stat(path))


def _local_stamp(about: os.stat_result) -> str:
    return f"{about.st_size}:{about.st_mtime_ns}:{about.st_ctime_ns}"


def remote_stamp(about: dict[str, Any]) -> str:
    return str([about.get(key) for key in ("size", "ETag", "etag", "mtime", "LastModified")])


def _entry(path: str, size: int, head: bytes | Exception, stamp: str) -> Entry:
    return Entry(path, path, size, head, functools.partial(storage.open_file, path), stamp)


def files(paths: Sequence[str]) -> Iterator[Entry]:
    """Local files. Many are requested before any is waited for."""
    for start in range(0, len(paths), _HEADS):
        found, opened = [], []
        try:
            for path in paths[start : start + _HEADS]:
                try:
                    about = os.stat(path)
                    storage.check_ordinary(about)
                    opened.append((os.open(path, os.O_RDONLY), path, about))
                    storage.request(opened[-1][0], 0, kinds.HEAD)
                except (OSError, InputError) as error:
                    found.append(_entry(path, 0, error, ""))
            for descriptor, path, about in opened:
                head: bytes | Exception
                try:
                    head = os.read(descriptor, kinds.HEAD)
                except OSError as error:
                    head = error
                found.append(_entry(path, about.st_size, head, _local_stamp(about)))
        finally:
            for descriptor, *_ in opened:
                os.close(descriptor)
        yield from sorted(found, key=lambda entry: entry.name)


def entries(folder: str, account: Account) -> Iterator[Entry]:
    return files(_walk(folder, account))


@dataclasses.dataclass(frozen=True)
class _ReadAhead:
    """A job of paths, whose next files come from the disk while the last ones are decoded."""

    items: list[Item]

    def __iter__(self) -> Iterator[Item]:
        for start in range(-_AHEAD, len(self.items), _AHEAD):
            for _, path in self.items[start + _AHEAD : start + 2 * _AHEAD]:
                with contextlib.suppress(OSError):
                    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
                    storage.request(descriptor, 0, 2**24)
                    os.close(descriptor)
            yield from self.items[max(start, 0) : start + _AHEAD]


def image_files(paths: Sequence[str], stamp: str) -> Source:
    """Files that the decoders read for themselves."""
    return Source(paths, stamp, lambda some: map(_ReadAhead, in_jobs((i, paths[i]) for i in some)))
