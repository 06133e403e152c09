"""Images in files and in tar archives."""

import contextlib
import lzma
import os
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

from jfeat.data.images import MOST_BYTES, SUFFIXES, reason
from jfeat.data.source import Item, Source, attempt, in_jobs, stamp_of
from jfeat.errors import InputError, require

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
_AHEAD = 16  # files that are requested at once
_DAMAGE = (tarfile.TarError, OSError, EOFError, zlib.error, lzma.LZMAError)


def hidden(name: str) -> bool:
    """Whether a file or folder is one that systems and tools leave behind."""
    return (name.startswith(".") and name not in (".", "..")) or name in ("__MACOSX", "@eaDir")


def walk(folder: str, faults: list[tuple[str, str]]) -> list[str]:
    """Every visible file below a folder, sorted. Links are followed, each folder once."""
    found, seen = [], {os.path.realpath(folder)}

    def complain(error: OSError) -> None:
        faults.append((error.filename, reason(error)))

    for root, folders, names in os.walk(folder, onerror=complain, followlinks=True):
        fresh = []
        for name in sorted(folders):
            if (
                not hidden(name)
                and (real := os.path.realpath(os.path.join(root, name))) not in seen
            ):
                seen.add(real)
                fresh.append(name)
        folders[:] = fresh
        found += [os.path.join(root, name) for name in names if not hidden(name)]
    return sorted(found)


def _request(path: str) -> None:
    """Have the system begin to read a file. This is only a hint, which macOS does not take."""
    with contextlib.suppress(OSError, AttributeError):
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            os.posix_fadvise(descriptor, 0, 2**24, os.POSIX_FADV_WILLNEED)
        finally:
            os.close(descriptor)


@dataclass(frozen=True)
class _ReadAhead:
    """A job of paths, whose next files come from the disk while the last ones are decoded."""

    items: list[Item]

    def __iter__(self) -> Iterator[Item]:
        for start in range(-_AHEAD, len(self.items), _AHEAD):
            for _, path in self.items[start + _AHEAD : start + 2 * _AHEAD]:
                _request(path)
            yield from self.items[max(start, 0) : start + _AHEAD]


def image_files(paths: Sequence[str]) -> Source:
    stamps = attempt(lambda i: stamp_of(paths[i]), range(len(paths)))
    stamp = ",".join(str(stamp) for _, stamp in stamps)
    return Source(paths, stamp, lambda some: map(_ReadAhead, in_jobs((i, paths[i]) for i in some)))


def _open(path: str) -> IO[Any]:
    if "://" not in path:
        return open(path, "rb")
    from etils import epath

    return epath.Path(path).open("rb")


def tar(path: str) -> Source:
    """An archive's images in name order, as in the folder that it was made from."""
    members: dict[str, tuple[int, int]] = {}  # a later member of the same name replaces it
    faults = []
    try:
        with _open(path) as file, tarfile.open(fileobj=file) as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # else it keeps every header
                visible = not any(map(hidden, member.name.split("/")))
                if member.isfile() and visible and member.name.lower().endswith(SUFFIXES):
                    members[member.name.removeprefix("./")] = (member.offset_data, member.size)
    except _DAMAGE as error:
        require(members, f"cannot read {path} as a tar archive; make or copy it again")
        faults.append((path, f"the archive breaks off ({reason(error)})"))
    names = sorted(members)
    places = [members[name] for name in names]

    def items(numbers: Sequence[int]) -> Iterator[Item]:
        with _open(path) as file, tarfile.open(fileobj=file) as archive:

            def read(number: int) -> bytes:
                offset, size = places[number]
                if size > MOST_BYTES:
                    raise InputError(f"it has {size:,} bytes, and the limit is {MOST_BYTES:,}")
                archive.fileobj.seek(offset)
                return archive.fileobj.read(size)

            # A compressed archive can only be read forwards.
            yield from attempt(read, sorted(numbers, key=places.__getitem__))

    return Source(
        [f"{path}/{name}" for name in names], stamp_of(path), lambda n: in_jobs(items(n)), faults
    )
