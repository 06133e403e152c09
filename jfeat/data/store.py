"""Thumbnails, decoded once and in parallel into a file that later runs map."""

import contextlib
import json
import os
import shutil
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import joblib
import numpy as np

from jfeat.data.images import Geometry
from jfeat.data.sources import Manifest, digest
from jfeat.data.worker import Decoded, decode_job
from jfeat.errors import require
from jfeat.storage import cache_folder

_LAYOUT = "1"  # part of a store's stamp; change it when decoding or the files change
_WORTH_PROCESSES = 4096  # images; fewer are decoded in threads, which start at once


class Store(NamedTuple):
    """Some of a manifest's images. One that is taller than wide lies transposed."""

    pixels: np.ndarray  # [n, short, long, channels] uint8, padded with zeros
    shapes: np.ndarray  # [n, 2]: the upright (h, w), or zeros if the image could not be used
    checksums: np.ndarray  # [n] of the pixels
    enlarged: int  # images that were smaller than a crop
    faults: list[tuple[str, str]]  # the names of unusable images, and why

    def upright(self, row: int) -> np.ndarray:
        h, w = self.shapes[row]
        return self.pixels[row, :h, :w] if h <= w else self.pixels[row, :w, :h].swapaxes(0, 1)


def _decode(
    manifest: Manifest, numbers: np.ndarray, geometry: Geometry, folder: Path
) -> Iterator[Decoded]:
    pool = joblib.Parallel(
        -1,
        prefer="processes" if len(numbers) >= _WORTH_PROCESSES else "threads",
        return_as="generator_unordered",
        batch_size=1,
        max_nbytes=None,
        idle_worker_timeout=5,  # they hold memory, and keep a `multiprocessing` child from ending
    )
    work = joblib.delayed(decode_job)
    return pool(work(*job, geometry, folder) for job in manifest.jobs(numbers))


def _write(
    folder: Path,
    manifest: Manifest,
    numbers: np.ndarray,
    geometry: Geometry,
    tick: Callable[[int], object],
) -> None:
    needed = len(numbers) * geometry.short * geometry.long * geometry.channels
    free = shutil.disk_usage(folder).free
    require(
        needed < free,
        f"the thumbnails need {needed / 1e9:.1f} GB and {folder.parent} has {free / 1e9:.1f} GB "
        "free; "
        "set JFEAT_CACHE to a folder on a larger disk",
    )
    table = np.zeros((len(numbers), 3), np.int64)  # h, w, checksum
    row_of = np.full(len(manifest), -1, np.int64)
    row_of[numbers[numbers >= 0]] = np.flatnonzero(numbers >= 0)
    row_of.tofile(folder / "rows")
    faults, enlarged = [], 0
    with open(folder / "pixels", "wb", buffering=0) as file:
        file.truncate(max(needed, 1))
        for done in _decode(manifest, np.sort(numbers[numbers >= 0]), geometry, folder):
            for number, result in done:
                if isinstance(result, str):
                    faults.append((manifest.names[number], result))
                else:
                    table[row_of[number]], enlarged = result[:3], enlarged + result[3]
            tick(len(done))
        os.fsync(file.fileno())
    (folder / "rows").unlink()
    np.save(folder / "table.npy", table)
    (folder / "notes.json").write_text(json.dumps({"enlarged": enlarged, "faults": sorted(faults)}))


def _read(folder: Path, geometry: Geometry) -> Store:
    table, notes = np.load(folder / "table.npy"), json.loads((folder / "notes.json").read_text())
    shape = (len(table), geometry.short, geometry.long, geometry.channels)
    pixels = np.memmap(folder / "pixels", np.uint8, "r", shape=shape)
    faults = [(name, why) for name, why in notes["faults"]]
    return Store(pixels, table[:, :2].astype(np.int32), table[:, 2], notes["enlarged"], faults)


def decode(
    manifest: Manifest,
    numbers: np.ndarray,
    geometry: Geometry,
    tick: Callable[[int], object] = lambda count: None,
    *,
    keep: bool = False,
) -> Store:
    """The thumbnails of the images `numbers`, in that order; -1 leaves a row empty.

    With `keep`, the store stays in the cache folder and is reused until the sources change,
    when the new one replaces it.
    """
    root = cache_folder() / "thumbnails"
    root.mkdir(parents=True, exist_ok=True, mode=0o700)
    family = digest([*manifest.given, str(geometry)])
    version = digest([_LAYOUT, str(manifest.stamp)])
    kept = root / f"{family}-{version}-{zlib.crc32(numbers.tobytes()):08x}"
    keep = keep and manifest.stamp is not None
    if keep and kept.exists():
        return _read(kept, geometry)
    for old in root.glob(f"{family}-*") if keep else ():
        if version not in old.name:
            shutil.rmtree(old, ignore_errors=True)
    for old in root.glob("partial-*"):  # what a killed process left a day or more ago
        if time.time() - int(old.name.split("-")[1]) > 24 * 3600:
            shutil.rmtree(old, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=f"partial-{int(time.time())}-", dir=root) as scratch:
        folder = Path(scratch).absolute() / "store"
        folder.mkdir()
        _write(folder, manifest, numbers, geometry, tick)
        store = _read(folder, geometry)  # the mapping outlives the file's name
        if keep:
            with contextlib.suppress(OSError):  # another process was quicker
                folder.rename(kept)
        return store
