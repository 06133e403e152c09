"""Any mix of sources, as one sorted list of images."""

import hashlib
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jfeat.data import files, images, indexed, video
from jfeat.data.source import Item, Source
from jfeat.errors import InputError, require

KINDS = "a folder, an image, a tar, a video, an .npy of images or tfds:NAME"


def digest(texts: Iterable[str]) -> str:
    hashed = hashlib.sha256()
    for text in texts:
        hashed.update(text.encode(errors="surrogateescape") + b"\0")
    return hashed.hexdigest()[:24]


class Manifest:
    """The images of some sources, numbered in a stable order. Nothing is decoded yet."""

    def __init__(
        self, specs: list[str], given: dict[str, list[Source]], faults: list[tuple[str, str]]
    ) -> None:
        self.specs = specs  # the paths and TFDS names that were given
        self.given = list(given)
        self.counts = [sum(len(source.names) for source in parts) for parts in given.values()]
        self.sources = sources = [source for parts in given.values() for source in parts]
        self.names = [name for source in sources for name in source.names]
        self.faults = [*faults, *(fault for source in sources for fault in source.faults)]
        stamps = [source.stamp for source in sources if source.stamp is not None]
        self.stamp = digest([*stamps, *self.names]) if len(stamps) == len(sources) else None

    def __len__(self) -> int:
        return len(self.names)

    def require_usable(self, usable: np.ndarray, faults: Sequence[tuple[str, str]]) -> None:
        """Refuse a source of which no image could be decoded."""
        ends = np.cumsum([0, *self.counts])
        for given, start, stop in zip(self.given, ends, ends[1:], strict=False):
            if not usable[start:stop].any():
                name = self.names[start]
                why = dict(faults).get(name, "it cannot be decoded")
                raise InputError(f"no image in {given} is usable; {name}: {why}")

    def jobs(self, numbers: np.ndarray) -> Iterator[tuple[int, Iterable[Item]]]:
        """Decoding jobs for increasing `numbers`, each with the offset of its items' numbers."""
        starts = np.cumsum([0, *(len(source.names) for source in self.sources)])
        parts = np.split(numbers, np.searchsorted(numbers, starts[1:-1]))
        for source, start, part in zip(self.sources, starts.tolist(), parts, strict=False):
            if len(part):
                yield from ((start, job) for job in source.jobs((part - start).tolist()))


def _container(path: str, frame_rate: float) -> Source | None:
    """The source for a file that holds many images, if its name says that it is one."""
    name = path.lower()
    if name.endswith(files.TAR_SUFFIXES):
        return files.tar(path)
    if name.endswith(video.SUFFIXES):
        return video.video(path, frame_rate)
    return indexed.npy(path) if name.endswith(".npy") else None


def _is_image(path: str) -> bool:
    return path.lower().endswith(images.SUFFIXES)


def _folder(path: str, frame_rate: float, faults: list[tuple[str, str]]) -> list[Source]:
    paths, known = files.walk(path, faults), len(faults)
    found = [files.image_files([p for p in paths if _is_image(p)])]
    for other in itertools.filterfalse(_is_image, paths):
        try:
            found += filter(None, [_container(other, frame_rate)])
        except InputError as error:
            faults.append((other, str(error)))
    hint = (
        faults[known][1] if len(faults) > known else "give one with JPEG, PNG or other image files"
    )
    require(any(source.names for source in found), f"the folder {path} holds no images; {hint}")
    return found


def _named(spec: str, frame_rate: float, faults: list[tuple[str, str]]) -> list[Source]:
    if spec.startswith("tfds:"):
        return [indexed.tfds(spec)]
    if "://" in spec:
        require(
            spec.lower().endswith(files.TAR_SUFFIXES),
            f"{spec} is remote, where only tars can be read",
        )
        return [files.tar(spec)]
    require(os.path.exists(spec), f"{spec} does not exist; give {KINDS}")
    if os.path.isdir(spec):
        return _folder(spec, frame_rate, faults)
    source = _container(spec, frame_rate)
    if source is None:
        raise InputError(f"{spec} is not a known kind of source; give {KINDS}")
    require(source.names, f"{spec} holds no images; give {KINDS}")
    return [source]


def _is_one_image(item: Any) -> bool:
    """Whether a list's entry is an image, and so the list one source rather than several."""
    item = item[0] if isinstance(item, tuple) and item else item
    shape = getattr(item, "shape", None)
    if shape is None:
        return isinstance(item, bytes | dict) or hasattr(item, "getpixel")
    return len(shape) == 2 or (len(shape) == 3 and shape[2] <= 4)


def list_images(sources: Any, *, frame_rate: float = 1.0) -> Manifest:
    """List one source or several. Paths are sorted, so their order has no effect."""
    if isinstance(sources, Manifest):
        return sources
    if isinstance(sources, Iterator):
        sources = list(sources)
    several = isinstance(sources, list | tuple | set) and not any(map(_is_one_image, sources))
    sources = list(sources) if several else [sources]
    require(sources, f"there is no source; give {KINDS}")
    named = {os.fspath(s) for s in sources if isinstance(s, str | os.PathLike)}
    remote = {spec for spec in named if spec.startswith("tfds:") or "://" in spec}
    specs = sorted(remote | {os.path.abspath(os.path.expanduser(spec)) for spec in named - remote})
    found: dict[str, list[Source]] = {}
    faults: list[tuple[str, str]] = []
    for loose, run in itertools.groupby(
        specs, lambda spec: _is_image(spec) and os.path.isfile(spec)
    ):
        paths = list(run)
        if loose:  # as from a shell's *.jpg: one bad file among them is skipped
            more = f" and {len(paths) - 1} more" if paths[1:] else ""
            found[paths[0] + more] = [files.image_files(paths)]
        else:
            found |= {spec: _named(spec, frame_rate, faults) for spec in paths}
    for item in (s for s in sources if not isinstance(s, str | os.PathLike)):
        name = f"<{type(item).__name__} {len(found)}>"
        require(
            hasattr(item, "__len__") and hasattr(item, "__getitem__"),
            f"{name} has no length and items",
        )
        require(len(item), f"{name} is empty")
        found[name] = [indexed.indexable(item, name)]
    return Manifest(specs, found, faults)
