"""Orbax checkpoints of an unfinished run, written by process 0 alone.

Each goes into a new folder, and `latest.json` then names it; only after that is the one before
removed. So a kill or a full disk at any moment leaves a whole one. Arrays are stored unsharded
and resume on any mesh. docs/model-format.md describes each version.
"""

import contextlib
import functools
import json
import logging
import os
import re
import tempfile
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from etils import epath
from jax import Array

from jfeat import storage
from jfeat.errors import require
from jfeat.kmeans.bounds import Bounds, Drift, Memory
from jfeat.network import Network
from jfeat.runs import model_file
from jfeat.runs.model_file import Arrays
from jfeat.whitening import Whitener

LATEST = "latest.json"
VERSION = 3  # the one before went with version 2 of config.json, and has no number of its own
_OWN = re.compile(r"[0-9a-f]{12}(\.orbax-checkpoint-tmp.*)?")  # names in the folder

Metrics = list[dict[str, Any]]


class Partial(NamedTuple):
    """A layer between two stages."""

    whitener: Whitener
    filters: Array | None = None
    iterations: int = 0  # done so far
    memory: Memory | None = None  # without it, K-means goes on as well, but to other bits


def flatten(
    below: Network, partial: Partial | None, metrics: Metrics
) -> tuple[Arrays, dict[str, Any]]:
    arrays, network = model_file.flatten(below)
    own: dict[str, Any] = {}
    if partial:
        own = {**partial.whitener._asdict(), "filters": partial.filters}
    if partial and partial.memory:
        named = {"drift": partial.memory.drift} | dict(enumerate(partial.memory.bounds))
        own |= {f"{name}.{k}": a for name, part in named.items() for k, a in part._asdict().items()}
    # Orbax stores no empty array.
    arrays |= jax.device_get({f"next.{k}": a for k, a in own.items() if a is not None and a.size})
    return arrays, {
        "version": VERSION,
        "network": network,
        "iterations": partial and partial.iterations,
        "batches": len(partial.memory.bounds) if partial and partial.memory else 0,
        "metrics": metrics,
    }


def unflatten(arrays: Arrays, about: dict[str, Any]) -> tuple[Network, Partial | None, Metrics]:
    require(
        about.get("version", 2) <= VERSION, "a later jfeat wrote this checkpoint; upgrade jfeat"
    )

    def read(kind: Any, prefix: object = None) -> Any:
        names = (f"next.{k}" if prefix is None else f"next.{prefix}.{k}" for k in kind._fields)
        return kind(*(arrays.get(name, np.zeros(0, np.int32)) for name in names))

    partial, bounds = None, [read(Bounds, index) for index in range(about.get("batches", 0))]
    if about["iterations"] is not None:
        memory = Memory(read(Drift, "drift"), bounds) if bounds else None
        filters: Any = arrays.get("next.filters")
        partial = Partial(read(Whitener), filters, about["iterations"], memory)
    return model_file.unflatten(arrays, about["network"]), partial, about["metrics"]


@functools.cache
def _checkpointer() -> Any:
    import orbax.checkpoint as ocp  # slow

    alone = ocp.options.MultiprocessingOptions(primary_host=0, active_processes={0})
    return ocp.Checkpointer(
        ocp.PyTreeCheckpointHandler(multiprocessing_options=alone), multiprocessing_options=alone
    )


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Orbax's threads log every step, and a traceback for each error that is raised anyway."""
    log = logging.getLogger("absl")
    level = log.level
    log.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        log.setLevel(level)


@contextlib.contextmanager
def _local(folder: epath.Path) -> Iterator[Path]:
    """Where Orbax works: in the folder itself, or in a stand-in for one in an object store."""
    if not storage.is_remote(folder):
        yield Path(folder).absolute()
        return
    with tempfile.TemporaryDirectory() as scratch:
        yield Path(scratch)


def _checksum(arrays: Arrays, description: dict[str, Any]) -> int:
    total = zlib.crc32(json.dumps(description).encode())
    for name in sorted(arrays):
        total = zlib.crc32(np.ascontiguousarray(arrays[name]).data, total)
    return total


def remove(folder: epath.Path, but: str | None = None) -> None:
    """Remove checkpoints, and nothing else that someone has put beside them."""
    if not folder.exists():
        return
    if but is None:
        (folder / LATEST).unlink(missing_ok=True)
    storage.remove_drafts(folder / LATEST)
    for old in folder.iterdir():
        if old.name != but and _OWN.fullmatch(old.name):
            with contextlib.suppress(FileNotFoundError):  # some stores list folders that are gone
                old.rmtree()
    if but is None and not storage.is_remote(folder) and not any(folder.iterdir()):
        folder.rmdir()


def save(folder: epath.Path, arrays: Arrays, description: dict[str, Any]) -> None:
    name = uuid.uuid4().hex[:12]
    with _local(folder) as local, _quiet():
        try:
            _checkpointer().save(local / name, arrays)
        except (ValueError, RuntimeError) as error:  # how TensorStore reports a failed write
            raise OSError(
                f"cannot write a checkpoint in {folder}: {str(error).splitlines()[0]}"
            ) from error
        files = [
            str(path.relative_to(local)) for path in (local / name).rglob("*") if path.is_file()
        ]
        for file in files if storage.is_remote(folder) else ():
            storage.write(folder / file, (local / file).read_bytes())
    latest = {"name": name, "files": files, "description": description}
    storage.write_json(folder / LATEST, latest | {"checksum": _checksum(arrays, description)})
    remove(folder, but=name)
    if marker := os.environ.get("JFEAT_PROGRESS"):  # launch/slurm.sh requeues only what advances
        with contextlib.suppress(OSError):
            Path(marker).write_text(name)


def restore(folder: epath.Path) -> tuple[Arrays, dict[str, Any]] | None:
    if not (folder / LATEST).exists():
        return None
    latest = storage.read_json(folder / LATEST)
    name, files = latest["name"], latest["files"]
    if not _OWN.fullmatch(name) or any(not f.startswith(f"{name}/") or ".." in f for f in files):
        raise ValueError(f"{LATEST} names other files")
    with _local(folder) as local, _quiet():
        for file in files if storage.is_remote(folder) else ():
            storage.write(local / file, (folder / file).read_bytes())
        found = _checkpointer().restore(local / name), latest["description"]
    if latest.get("checksum") not in (None, _checksum(*found)):
        raise ValueError("its checksum is wrong")
    return found
