"""Orbax checkpoints of an unfinished run, written by process 0 alone.

Each goes into a new folder, and `latest.json` then names it; only after that is the one before
removed. So a kill or a full disk at any moment leaves a whole one. Arrays are stored unsharded
and resume on any mesh.
"""

import contextlib
import functools
import logging
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from etils import epath

from jfeat import storage
from jfeat.training.model_file import Arrays

LATEST = "latest.json"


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
    storage.write_json(folder / LATEST, {"name": name, "files": files, "description": description})
    for old in folder.iterdir():
        if old.name not in (name, LATEST):
            old.rmtree() if old.is_dir() else old.unlink()


def restore(folder: epath.Path) -> tuple[Arrays, dict[str, Any]] | None:
    if not (folder / LATEST).exists():
        return None
    latest = storage.read_json(folder / LATEST)
    with _local(folder) as local, _quiet():
        for file in latest["files"] if storage.is_remote(folder) else ():
            storage.write(local / file, (folder / file).read_bytes())
        return _checkpointer().restore(local / latest["name"]), latest["description"]
