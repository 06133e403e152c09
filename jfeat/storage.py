"""Files that are either whole or absent, on a disk or in an object store."""

import contextlib
import glob
import json
import os
import stat
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from jfeat import cache
from jfeat.errors import InputError, require

if TYPE_CHECKING:  # every decoding process imports this module
    from etils import epath

PathLike = str | os.PathLike[str]

STORES = ("gs", "s3", "az")


def locate(path: PathLike) -> "epath.Path":
    from etils import epath

    return epath.Path(os.path.expanduser(path))


def is_remote(path: PathLike) -> bool:
    return "://" in os.fspath(path)


def store_of(path: PathLike) -> tuple[Any, str]:
    """A remote path's file system, and its name there."""
    import fsspec

    scheme = os.fspath(path).partition("://")[0]
    require(scheme in STORES, f"{path} is in no object store; copy it here, or to gs:// or s3://")
    try:
        store = fsspec.filesystem(scheme)
    except ImportError as error:
        raise InputError(f"cannot reach {path}: {error}") from None
    return store, store._strip_protocol(os.fspath(path))


def check_ordinary(about: os.stat_result) -> None:
    require(stat.S_ISREG(about.st_mode), "it is a pipe, device or folder; give an ordinary file")


def open_file(path: PathLike) -> IO[bytes]:
    """For reading. A pipe is refused, since opening one waits for a writer."""
    if is_remote(path):
        store, inner = store_of(path)
        return store.open(inner, "rb")
    check_ordinary(os.stat(path))
    return open(path, "rb")


def request(file: IO[bytes] | int, start: int, size: int) -> None:
    """Have the system begin to read. This is only a hint, and only local files take it."""
    with contextlib.suppress(OSError, AttributeError):
        descriptor = file if isinstance(file, int) else file.raw.fileno()  # type: ignore[attr-defined]
        os.posix_fadvise(descriptor, start, size, os.POSIX_FADV_WILLNEED)


def sync(path: PathLike) -> None:
    """Have a local file or a folder's entries reach the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def draft_of(path: PathLike) -> Path:
    return Path(path).with_name(f".{Path(path).name}.{uuid.uuid4().hex[:8]}.partial")


def drafts_of(path: PathLike) -> Path:
    """A pattern that every `draft_of` matches."""
    place = Path(glob.escape(os.fspath(path)))
    return place.with_name(f".{place.name}.{'[0-9a-f]' * 8}.partial")


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """An empty local file to write to, which becomes `path` only if the block succeeds."""
    if is_remote(path):  # an object appears only once its upload is complete
        store, inner = store_of(path)
        with tempfile.NamedTemporaryFile(dir=cache.folder()) as copy:
            yield Path(copy.name)
            store.put_file(copy.name, inner)
        return
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = draft_of(path)
    try:
        draft.touch()
        yield draft
        sync(draft)
        draft.replace(path)
        sync(path.parent)
    finally:
        draft.unlink(missing_ok=True)


def remove_drafts(path: PathLike) -> None:
    """Remove what killed processes left of a file. Only its one writer may."""
    for draft in () if is_remote(path) else glob.glob(str(drafts_of(path))):
        Path(draft).unlink(missing_ok=True)


def write(path: PathLike, data: bytes | str) -> None:
    data = data.encode(errors="backslashreplace") if isinstance(data, str) else data
    with replacing(path) as draft:
        draft.write_bytes(data)


def write_json(path: PathLike, value: Any) -> None:
    write(path, json.dumps(value, indent=2) + "\n")


def read_json(path: PathLike) -> Any:
    with open_file(locate(path)) as file:
        return json.load(file)


def check_writable(folder: PathLike) -> None:
    """Refuse, before any work, a folder that could not be made or written to."""
    if is_remote(folder):
        return
    path = Path(folder).absolute()
    nearest = next(place for place in (path, *path.parents) if place.exists())
    require(
        nearest.is_dir(), f"{nearest} is a file, so {folder} cannot be a folder; choose another"
    )
    require(os.access(nearest, os.W_OK), f"{nearest} cannot be written to; choose another folder")
