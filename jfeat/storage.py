"""Files that are either whole or absent, on a disk or in an object store."""

import contextlib
import json
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from etils import epath

from jfeat.errors import require

PathLike = str | os.PathLike[str]


def cache_folder() -> Path:
    """Where thumbnails and compiled programs are kept. Anything in it can be deleted."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jfeat"
    return Path(os.environ.get("JFEAT_CACHE") or usual)


def locate(path: PathLike) -> epath.Path:
    return epath.Path(os.path.expanduser(path))


def is_remote(path: PathLike) -> bool:
    return "://" in os.fspath(path)


def sync(path: PathLike) -> None:
    """Have a local file or a folder's entries reach the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """A local name to write to, which becomes `path` only if the block succeeds."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield draft
        sync(draft)
        draft.replace(path)
        sync(path.parent)
    finally:
        draft.unlink(missing_ok=True)


def write(path: PathLike, data: bytes | str) -> None:
    data = data.encode(errors="backslashreplace") if isinstance(data, str) else data
    if is_remote(path):  # an object appears only once its upload is complete
        locate(path).write_bytes(data)
        return
    with replacing(path) as draft:
        draft.write_bytes(data)


def write_json(path: PathLike, value: Any) -> None:
    write(path, json.dumps(value, indent=2) + "\n")


def read_json(path: PathLike) -> Any:
    return json.loads(locate(path).read_bytes())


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
