"""Files that all processes of a job read or write at once."""

import contextlib
import io
import os
from collections.abc import Callable, Iterator, Sequence
from typing import IO

from jfeat import storage
from jfeat.parallel import hosts

LEAST_SHARE = 2**23  # bytes that are worth a writer; S3 joins no part under 5 MiB
MOST_WRITERS = 32  # Cloud Storage joins no more parts

Pieces = Sequence[bytes | memoryview]


def open_together(path: storage.PathLike) -> IO[bytes]:
    """A file that all processes read whole. Of an object in a store, each fetches a share."""
    index, count = hosts.place()
    if count == 1 or not storage.is_remote(path):
        return storage.open_file(path)
    store, inner = storage.store_of(path)
    start, end = (store.size(inner) * part // count for part in (index, index + 1))
    share = store.cat_file(inner, start=start, end=end) if start < end else b""
    return io.BytesIO(b"".join(hosts.collect_bytes(share)))


@contextlib.contextmanager
def file_on_first(path: storage.PathLike) -> Iterator[IO[bytes]]:
    """A file that appears once it is whole. What the other processes write is dropped."""
    target = storage.replacing(path) if hosts.is_first() else contextlib.nullcontext(os.devnull)
    with target as draft, open(draft, "wb") as file:
        yield file


def writers(size: int, processes: int) -> int:
    """How many processes share the writing of so many bytes."""
    return max(min(processes, size // LEAST_SHARE, MOST_WRITERS), 1)


def _between(pieces: Pieces, start: int, end: int) -> Iterator[bytes | memoryview]:
    for piece in pieces:
        yield piece[max(start, 0) : max(end, 0)]
        start, end = start - len(piece), end - len(piece)


def _write_shares(write: Callable[[int, Pieces], str], pieces: Pieces, count: int) -> list[str]:
    """`write(start, share)` for each share. Process 0 stands in for any process that cannot."""
    size, index, name = sum(map(len, pieces)), hosts.place()[0], None

    def share(part: int) -> str:
        start, end = size * part // count, size * (part + 1) // count
        return write(start, list(_between(pieces, start, end)))

    if index < count:
        with contextlib.suppress(Exception):  # a store's client raises many kinds
            name = share(index)
    names = hosts.collect(name)[:count]
    return hosts.on_first(lambda: [name or share(part) for part, name in enumerate(names)])


def _write_in_place(path: storage.PathLike, pieces: Pieces, count: int) -> None:
    with hosts.entered_on_first(storage.replacing(path)) as made:
        draft = hosts.on_first(lambda: str(made))

        def write(start: int, share: Pieces) -> str:
            with open(draft, "r+b") as file:  # absent, where the disk is not shared
                file.seek(start)
                file.writelines(share)
            storage.sync(draft)
            return draft

        _write_shares(write, pieces, count)


def _write_in_parts(path: storage.PathLike, pieces: Pieces, count: int) -> None:
    def write(_: int, share: Pieces) -> str:
        store, inner = storage.store_of(path)
        store.pipe_file(part := str(storage.draft_of(inner)), b"".join(share))
        return part

    def join(parts: list[str]) -> None:
        store, inner = storage.store_of(path)
        store.merge(inner, parts)
        store.invalidate_cache()
        store.rm(store.glob(str(storage.drafts_of(inner))))  # a killed job's too

    parts = _write_shares(write, pieces, count)
    hosts.on_first(lambda: join(parts))


def write_together(path: storage.PathLike, pieces: Pieces) -> None:
    """A file whose bytes every process holds. It appears once it is whole."""
    sizes = list(map(len, pieces))
    count = writers(sum(sizes), hosts.place()[1]) if hosts.agree(sizes) else 1
    if not storage.is_remote(path):
        _write_in_place(path, pieces, count)
    elif count > 1 and hosts.on_first(lambda: hasattr(storage.store_of(path)[0], "merge")):
        _write_in_parts(path, pieces, count)
    else:
        _write_in_place(path, pieces, 1)
