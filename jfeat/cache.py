"""The folder of things that can be made again: thumbnails, compiled programs and scratch files."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from jfeat.errors import InputError, require

GB = 20  # the cap, unless JFEAT_CACHE_GB gives another


def folder(name: str = "") -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jfeat"
    path = Path(os.environ.get("JFEAT_CACHE") or usual).absolute() / name
    path.mkdir(parents=True, exist_ok=True, mode=0o700)
    return path


@contextlib.contextmanager
def _holding(path: Path) -> Iterator[None]:
    """Have a scratch folder, and then remove it."""
    import filelock

    with filelock.FileLock(f"{path}.lock", blocking=False):
        try:
            yield
        finally:
            shutil.rmtree(path, ignore_errors=True)  # NFS keeps the files that are still open
            if not path.exists():
                Path(f"{path}.lock").unlink(missing_ok=True)


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    """An empty folder. If this process is killed, the next to ask for one removes it."""
    for lock in folder("thumbnails").glob("scratch-*.lock"):
        with contextlib.suppress(OSError), _holding(lock.with_suffix("")):  # unless it is held
            pass
    path = folder("thumbnails") / f"scratch-{uuid.uuid4().hex}"
    with _holding(path):
        path.mkdir()
        yield path


def require_room(needed: int, things: str) -> None:
    free = shutil.disk_usage(folder()).free
    require(
        needed < free,
        f"{things} need {needed / 1e9:.1f} GB and {folder()} has {free / 1e9:.1f} GB "
        "free; set JFEAT_CACHE to a folder on a larger disk",
    )


def _cap() -> float:
    try:
        return 1e9 * float(os.environ.get("JFEAT_CACHE_GB") or GB)
    except ValueError:
        raise InputError("JFEAT_CACHE_GB is not a number; set it to one, such as 20") from None


def trim(keep: Path | None = None) -> None:
    """Remove the stores and programs that were used longest ago, until the rest fit the cap."""
    stores = folder("thumbnails").glob(f"{'[0-9a-f]' * 24}-*")
    entries = []
    for path in (*stores, *folder("compiled").glob("*-cache")):
        with contextlib.suppress(OSError):  # another process may be trimming too
            abouts = [file.stat() for file in (path.iterdir() if path.is_dir() else [path])]
            used = max((about.st_mtime for about in abouts), default=0)
            entries.append((path == keep, used, sum(about.st_size for about in abouts), path))
    excess = sum(entry[2] for entry in entries) - _cap()
    for is_kept, _, size, path in sorted(entries):
        if excess <= 0 or is_kept:
            break
        shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink(missing_ok=True)
        excess -= size
