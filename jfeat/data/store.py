"""Thumbnails, decoded once and in parallel into a file that later runs map."""

import contextlib
import shutil
import warnings
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import joblib
import numpy as np

from jfeat import cache
from jfeat.data import worker
from jfeat.data.account import Account, counted
from jfeat.data.images import Geometry
from jfeat.data.sources import Manifest, digest
from jfeat.data.worker import FACTS
from jfeat.errors import InputError

FLAT = 4  # grey levels, below which an image shows nothing
_LAYOUT = "2"  # part of a store's stamp; change it when decoding or the files change
_WORTH_PROCESSES = 4096  # images; fewer are decoded in threads, which start at once


class Store(NamedTuple):
    """Some of a manifest's images. One that is taller than wide lies transposed."""

    pixels: np.ndarray  # [n, short, long, channels] uint8, padded with zeros
    facts: np.ndarray  # [n] of `FACTS`; zeros if the image could not be used
    faults: dict[str, str]  # the names of unusable images, and why

    @property
    def shapes(self) -> np.ndarray:
        """[n, 2]: the upright (h, w)."""
        return self.facts["shape"]

    def upright(self, row: int) -> np.ndarray:
        h, w = self.shapes[row]
        return self.pixels[row, :h, :w] if h <= w else self.pixels[row, :w, :h].swapaxes(0, 1)


def _decoded(manifest: Manifest, numbers: np.ndarray, *where: object) -> Iterator[worker.Decoded]:
    pool = joblib.Parallel(
        -1,
        prefer="processes" if len(numbers) >= _WORTH_PROCESSES else "threads",
        return_as="generator_unordered",
        batch_size=1,
        max_nbytes=None,
        initializer=worker.begin,
        idle_worker_timeout=5,  # they hold memory, and keep a `multiprocessing` child from ending
    )
    work = joblib.delayed(worker.decode_job)
    with warnings.catch_warnings(action="ignore"):
        yield from pool(work(*job, *where) for job in manifest.jobs(numbers))


def _pixels(folder: Path, count: int, geometry: Geometry) -> np.ndarray:
    shape = (count, geometry.short, geometry.long, geometry.channels)
    return np.memmap(folder / "pixels", np.uint8, "r", shape=shape)


def _whole_rows(folder: Path, count: int, geometry: Geometry) -> np.ndarray | None:
    """A kept store's facts, without those of damaged thumbnails; None if it cannot be used."""
    try:
        with np.load(folder / "facts.npz") as file:  # a zip, so it has a checksum of its own
            facts = file["facts"]
        sums = np.fromiter(map(zlib.crc32, np.asarray(_pixels(folder, count, geometry))), np.int64)
        facts[sums != facts["checksum"]] = 0
    except Exception:  # whatever is wrong with it, it can be made again
        return None
    return facts


def _make_room(folder: Path, count: int, geometry: Geometry) -> None:
    needed = count * geometry.short * geometry.long * geometry.channels
    cache.require_room(needed, "the thumbnails")
    with open(folder / "pixels", "wb") as file:
        file.truncate(needed)


def decode(
    manifest: Manifest,
    numbers: np.ndarray,
    geometry: Geometry,
    tick: Callable[[int], object] = lambda count: None,
    *,
    keep: bool = False,
) -> Store:
    """The thumbnails of the images `numbers`, in that order; -1 leaves a row empty.

    With `keep`, the store stays in the cache until the sources change. A later call decodes only
    the rows that are damaged or that failed before.
    """
    family, version = (
        digest([*manifest.given, str(geometry)]),
        digest([_LAYOUT, str(manifest.stamp)]),
    )
    kept = cache.folder("thumbnails") / f"{family}-{version}-{zlib.crc32(numbers.tobytes()):08x}"
    keep = keep and manifest.stamp is not None
    facts = _whole_rows(kept, len(numbers), geometry) if keep else None
    with cache.scratch() as scratch:
        folder = kept
        if facts is None:
            for old in kept.parent.glob(f"{family}-*") if keep else ():
                if old == kept or version not in old.name:
                    shutil.rmtree(old, ignore_errors=True)
            folder, facts = scratch / "store", np.zeros(len(numbers), FACTS)
            folder.mkdir()
            _make_room(folder, len(numbers), geometry)
        rows = np.flatnonzero((numbers >= 0) & (facts["shape"][:, 0] == 0))
        row_of = np.full(len(manifest), -1, np.int64)
        row_of[numbers[rows]] = rows
        row_of.tofile(scratch / "rows")
        faults = {}
        for done in _decoded(manifest, np.sort(numbers[rows]), geometry, folder, scratch / "rows"):
            for number, result in done:
                if isinstance(result, str):
                    faults[manifest.names[number]] = result
                else:
                    facts[row_of[number]] = result
            tick(len(done))
        store = Store(_pixels(folder, len(numbers), geometry), facts, faults)
        if keep:
            np.savez(scratch / "facts.npz", facts=facts)
            (scratch / "facts.npz").replace(folder / "facts.npz")
            with contextlib.suppress(OSError):  # another process was quicker
                folder.rename(kept)
            cache.trim(keep=kept)
    return store  # the mapping outlives the file's name


def account_for(manifest: Manifest, facts: np.ndarray, faults: dict[str, str]) -> Account:
    """The listing's account, brought up to date by the `facts` of all its images, in order."""
    usable, listed = facts["shape"][:, 0] > 0, manifest.account
    frames = "only an animation's first frame is used; save the others as images or a video"
    unused = {f"{manifest.names[i]}[1:]": frames for i in np.flatnonzero(facts["more"])}
    notes = list(listed.notes)
    if len(flat := np.flatnonzero(usable & (facts["contrast"] < FLAT))):
        notes.append(f"{counted(len(flat), 'flat image')}, such as {manifest.names[flat[0]]}")
    return Account(int(usable.sum()), unused | listed.unused | faults, listed.side, notes)


def require_usable(manifest: Manifest, facts: np.ndarray, account: Account) -> None:
    """Refuse a source of which no image could be decoded, and images that nearly all are flat."""
    usable, ends = facts["shape"][:, 0] > 0, np.cumsum([0, *manifest.counts])
    for given, start, stop in zip(manifest.given, ends, ends[1:], strict=False):
        if not usable[start:stop].any():
            name = manifest.names[start]
            raise InputError(f"no image in {given} is usable; {name}: {account.unused[name]}")
    flat = np.flatnonzero(usable & (facts["contrast"] < FLAT))
    if len(flat) >= max(0.9 * account.images, 4):
        raise InputError(
            f"{len(flat):,} of {account.images:,} images are flat, such as "
            f"{manifest.names[flat[0]]}. They may be label masks, transparent, or on another scale "
            "than the rest of their array; look with jfeat inspect, and give the pictures"
        )
