"""A fit's folder: what it was asked for, checkpoints on the way, and the centroids."""

import contextlib
import importlib.metadata
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from etils.epath import Path

from jfeat import outputs, storage
from jfeat.data.npy import write_header
from jfeat.errors import reading, require
from jfeat.parallel import hosts, stopping
from jfeat.parallel.files import file_on_first
from jfeat.runs import checkpoints, model_file

VERSION = 1  # of fit.json and of a fit's checkpoint
ABOUT, CHECKPOINTS = "fit.json", "fit-checkpoints"
LABELS = ("labels", "scores", "sizes", "top_labels", "top_scores")
RESULTS = ("centroids", "objective", *LABELS)
PAUSE = 2.0  # seconds of work between checkpoints, at least
COST = 0.05  # and they take at most this share of the time


class Attempt(NamedTuple):
    """One start, as far as it has got."""

    centroids: Any
    objective: list[float]
    search: list[str]


def checksum(*arrays: Any) -> int:
    return zlib.crc32(b"".join(np.asarray(a).tobytes() for a in arrays if a is not None))


@contextlib.contextmanager
def replacing(out: Path, names: Sequence[str]) -> Iterator[Callable[..., None]]:
    """Yields `write(name, rows, count)`, for arrays that come in pieces. None appears until all
    are whole, and then none of the old `names` is left."""
    with contextlib.ExitStack() as stack:
        streams: dict[str, Any] = {}

        def write(name: str, rows: np.ndarray, count: int | None = None) -> None:
            if name not in streams:
                streams[name] = stack.enter_context(file_on_first(out / f"{name}.npy"))
                write_header(streams[name], rows.dtype, (count or len(rows), *rows.shape[1:]))
            streams[name].write(rows.tobytes())

        yield write
        for stream in streams.values():
            stream.flush()  # a full disk shows now, while the old results are whole
        for name in names if hosts.is_first() else ():
            (out / f"{name}.npy").unlink(missing_ok=True)


class FitFolder:
    """Made by `claimed`. All hosts call each method together."""

    def __init__(self, path: Path, told_to_stop: Callable[[], bool]) -> None:
        self.path, self._told_to_stop = path, told_to_stop
        self._checkpoints, self._due = path / CHECKPOINTS, 0.0
        self._about: dict[str, Any] = {}

    def resume(self, settings: dict[str, Any], inputs: dict[str, Any]) -> tuple[int, list[Attempt]]:
        """The number of the start in progress, and the best before it, if any, followed by it."""
        versions = {name: importlib.metadata.version(name) for name in ("jfeat", "jax")}
        self._about = {"version": VERSION, "settings": settings, "inputs": inputs, **versions}
        self._due, remedy = time.monotonic() + PAUSE, "delete that folder to start again"

        def read() -> bytes | None:
            with reading(self._checkpoints, remedy):
                found = checkpoints.restore(self._checkpoints)
                return found and model_file.pack(*found)

        if (data := hosts.on_first(read)) is None:
            return 0, []
        with reading(self._checkpoints, remedy):
            arrays, about = model_file.unpack(data)
            require(about["version"] <= VERSION, "a later jfeat wrote it; upgrade jfeat")
            old = about["settings"]
            changes = [f"{k} is {old[k]}, not {v}" for k, v in settings.items() if old[k] != v]
            changes += ["its rows differ"] * (about["inputs"]["checksum"] != inputs["checksum"])
            require(not changes, f"it is of another fit: {'; '.join(changes)}; {remedy}")
            attempts = [Attempt(arrays[str(i)], *own) for i, own in enumerate(about["attempts"])]
            return about["start"], attempts

    def note(self, start: int, attempts: Callable[[], list[Attempt]]) -> None:
        """Checkpoint, if it is time to."""
        stop, began = self._told_to_stop(), time.monotonic()
        if not (stop or hosts.on_first(lambda: began >= self._due)):
            return
        now = attempts()
        arrays = {str(i): np.asarray(own.centroids) for i, own in enumerate(now)}
        about = self._about | {"start": start, "attempts": [own[1:] for own in now]}
        hosts.on_first(lambda: checkpoints.save(self._checkpoints, arrays, about))
        self._due = time.monotonic() + max(PAUSE, (time.monotonic() - began) / COST)
        if stop:
            stopping.leave()

    @contextlib.contextmanager
    def finishing(self, centroids: Any, objective: np.ndarray) -> Iterator[Callable[..., None]]:
        """Write the results, with whatever else is given to the `replacing` that this yields."""
        with replacing(self.path, RESULTS) as write:
            write("centroids", np.asarray(centroids))
            write("objective", objective)
            yield write
            hosts.on_first(lambda: (self.path / ABOUT).unlink(missing_ok=True))
        hosts.on_first(lambda: storage.write(self.path / ABOUT, outputs.signed_json(self._about)))
        hosts.on_first(lambda: checkpoints.remove(self._checkpoints))


@contextlib.contextmanager
def claimed(out: storage.PathLike, inputs: Sequence[str]) -> Iterator[FitFolder]:
    folder = storage.locate(out)
    paths = [*(folder / f"{name}.npy" for name in RESULTS), folder / ABOUT]
    with hosts.entered_on_first(outputs.claimed(paths, inputs)), stopping.on_sigterm() as told:
        yield FitFolder(folder, told)


def objective_in(folder: Path) -> str | None:
    """That of a finished fit, if its folder records it."""
    if not (folder / ABOUT).exists():
        return None
    with reading(folder / ABOUT, "delete it, and give --objective"):
        return str(storage.read_json(folder / ABOUT)["settings"]["objective"])
