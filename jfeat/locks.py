"""One writer at a time. A writer that has died holds nothing."""

import contextlib
import itertools
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jfeat import storage
from jfeat.errors import InputError, is_outage, require

BEAT = 3.0  # seconds between the signs of life that an owner leaves in an object store
SILENCE = 5  # beats, after which it counts as dead


@contextlib.contextmanager
def _locked(path: Path, refusal: str) -> Iterator[Callable[[], None]]:
    import filelock

    made = [folder for folder in path.absolute().parents if not folder.exists()]
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path, blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(refusal) from None
    try:
        yield lambda: None
    finally:
        path.unlink(missing_ok=True)
        lock.release()
        with contextlib.suppress(OSError):  # unless something was written after all
            for folder in made:
                folder.rmdir()


@contextlib.contextmanager
def _leased(path: Any, refusal: str) -> Iterator[Callable[[], None]]:
    """An object store has no locks, so the owner keeps changing an object. No clocks need agree."""

    def read() -> str:
        store, inner = storage.store_of(path)
        store.invalidate_cache()
        return store.cat_file(inner).decode(errors="replace") if store.exists(inner) else ""

    seen = read()
    for _ in range(SILENCE if seen else 0):
        time.sleep(BEAT)
        require(read() in (seen, ""), refusal)
    own, ended, lost = uuid.uuid4().hex, threading.Event(), threading.Event()

    def beat() -> None:
        for count in itertools.count():
            if ended.wait(BEAT):
                return
            with contextlib.suppress(Exception):  # the next beat may get through
                if not read().startswith(own):
                    return lost.set()  # two began at the same moment, and the other wrote last
                storage.write(path, f"{own} {count}")

    storage.write(path, own)
    (heart := threading.Thread(target=beat, daemon=True)).start()
    try:
        yield lambda: require(not lost.is_set(), refusal)
    finally:
        ended.set()
        heart.join(BEAT)
        with contextlib.suppress(Exception):  # a store that has failed need not be waited for
            if not is_outage(sys.exception()) and read().startswith(own):
                path.unlink()


def owning(path: storage.PathLike, refusal: str) -> contextlib.AbstractContextManager[Any]:
    """Own a file, or fail with `refusal`. What it yields fails likewise if the file was lost."""
    place = storage.locate(path)
    lock = place.parent / f".{place.name}.lock"
    return _leased(lock, refusal) if storage.is_remote(path) else _locked(Path(lock), refusal)
