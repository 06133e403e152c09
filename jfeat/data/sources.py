"""Any mix of sources, as one sorted list of images."""

import contextlib
import functools
import hashlib
import itertools
import os
import unicodedata
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jfeat import storage
from jfeat.data import folders, indexed, kinds, pixels, remote
from jfeat.data.account import Account
from jfeat.data.containers import Walk, images_first
from jfeat.data.source import Found, Item, Reading, Source, in_jobs
from jfeat.errors import InputError, require

KINDS = "a folder, an image, an archive, a video, an array of images or tfds:NAME"


def digest(texts: Iterable[str]) -> str:
    hashed = hashlib.sha256()
    for text in texts:
        hashed.update(text.encode(errors="surrogateescape") + b"\0")
    return hashed.hexdigest()[:24]


def _folder_of(name: str) -> str | None:
    return unicodedata.normalize("NFC", os.path.basename(os.path.dirname(name))) or None


class Manifest:
    """The images of some sources, numbered in a stable order. Nothing is decoded yet."""

    def __init__(self, specs: list[str], given: dict[str, list[Source]], account: Account) -> None:
        self.specs = specs  # the paths and TFDS names that were given
        self.given = list(given)
        self.counts = [sum(len(source.names) for source in parts) for parts in given.values()]
        self.sources = sources = [source for parts in given.values() for source in parts]
        self.names = [name for source in sources for name in source.names]
        self.account, account.images = account, len(self.names)  # as far as listing can tell
        self.readers = np.repeat([s.reader for s in sources], [len(s.names) for s in sources])
        stamps = [source.stamp for source in sources if source.stamp is not None]
        self.stamp = digest([*stamps, *self.names]) if len(stamps) == len(sources) else None

    def __len__(self) -> int:
        return len(self.names)

    def classes(self) -> list[str | None]:
        """Each image's label if its source has those, and otherwise the name of its folder."""
        return [
            name
            for source in self.sources
            for name in (source.classes() if source.classes else map(_folder_of, source.names))
        ]

    def jobs(self, numbers: np.ndarray) -> Iterator[tuple[int, Iterable[Item]]]:
        """Decoding jobs for increasing `numbers`, each with the offset of its items' numbers."""
        starts = np.cumsum([0, *(len(source.names) for source in self.sources)])
        parts = np.split(numbers, np.searchsorted(numbers, starts[1:-1]))
        for source, start, part in zip(self.sources, starts.tolist(), parts, strict=False):
            if len(part):
                yield from ((start, job) for job in source.jobs((part - start).tolist()))


def _container(found: Found, frame_rate: float) -> Source:
    def jobs(numbers: Sequence[int]) -> Iterator[Iterable[Item]]:
        assert found.contents
        reading = functools.partial(Reading, functools.partial(storage.open_file, found.key))
        if found.contents.share and not storage.is_remote(found.key):
            return itertools.starmap(reading, found.contents.share(numbers))
        return in_jobs(reading(found.contents.read, numbers))

    return Source(found.names, f"{found.stamp}:{frame_rate}", jobs, reader=found.reader)


def _sources(found: list[Found], frame_rate: float) -> list[Source]:
    """One for each container, and for each run of image files."""
    sources = []
    for (are_images, reader), run in itertools.groupby(found, lambda f: (not f.contents, f.reader)):
        if are_images:
            names, stamps = zip(*((each.name, each.stamp) for each in run), strict=True)
            sources.append(folders.image_files(names, digest(stamps))._replace(reader=reader))
        else:
            sources += [_container(each, frame_rate) for each in run]
    return sources


def _require_images(spec: str, sources: list[Source], account: Account) -> list[Source]:
    if any(source.names for source in sources):
        return sources
    require(spec not in account.unused, f"cannot use {spec}: {account.unused.get(spec)}")
    faults = (f"{name}: {why}" for name, why in account.unused.items() if name.startswith(spec))
    raise InputError(f"{spec} holds no images; {next(faults, f'give {KINDS}')}")


def _named(spec: str, walk: Walk, fetched: dict[str, list[Found]]) -> list[Source]:
    if spec.startswith("tfds:"):
        from jfeat.data.tfds import data_set

        return [data_set(spec)]
    require(spec in fetched or os.path.exists(spec), f"{spec} does not exist; give {KINDS}")
    found = fetched[spec] if spec in fetched else walk.each(folders.entries(spec, walk.account))
    sources = _sources(images_first(walk.settled(found)), walk.frame_rate)
    return _require_images(spec, sources, walk.account)


def _fetched(
    specs: list[str], walk: Walk, held: contextlib.ExitStack, together: bool
) -> dict[str, list[Found]]:
    """What is found under each spec that exists in an object store."""
    exist = [spec for spec in specs if storage.store_of(spec)[0].exists(spec)]
    listed = {spec: remote.objects(spec, walk.account) for spec in exist}
    every = list(itertools.chain(*listed.values()))
    found = remote.walked(every, walk, held, together) if every else {}
    return {spec: [found[o.path] for o in own if o.path in found] for spec, own in listed.items()}


def _loose(paths: list[str], walk: Walk) -> dict[str, list[Source]]:
    """Files, as from a shell's `*`. Those that are no images are skipped, as in a folder."""
    found, account = walk.through(folders.files(paths)), walk.account
    given = {}
    for source in _sources(found, walk.frame_rate):
        if source.names:
            more = f" and {len(source.names) - 1:,} more" * (len(source.names) > 1)
            given[source.names[0] + more] = [source]
    empty = {each.name for each in found if not each.names} | account.unused.keys()
    for path in paths:  # but an archive that was asked for and cannot be read is too much to lose
        if path in empty and kinds.suffix(path) in kinds.CONTAINERS and os.path.isfile(path):
            _require_images(path, [], account)
    return given


def _are_images(entries: Sequence[Any], account: Account) -> bool:
    """Whether a list is one source of images, rather than several sources."""
    shapes, certain = [], False
    for entry in (entries[i] for i in pixels.spread(len(entries))):
        if isinstance(entry, str | os.PathLike):
            if os.path.isdir(entry) or kinds.suffix(os.fspath(entry)) in kinds.CONTAINERS:
                return False
        elif hasattr(entry, "__array__") and hasattr(entry, "shape"):
            shapes.append(tuple(entry.shape))
        else:  # an item with a label, encoded bytes, or a Pillow image
            certain |= isinstance(entry, tuple | Mapping | bytes) or hasattr(entry, "getpixel")
    return certain or (bool(shapes) and indexed.are_images(shapes, True, account))


def _in_memory(item: Any, name: str, account: Account) -> Source:
    shape = tuple(getattr(item, "shape", ())) if hasattr(item, "__array__") else ()
    require(
        hasattr(item, "__len__") and hasattr(item, "__getitem__") and not isinstance(item, dict),
        f"{name} has no length and numbered items; give {KINDS}, or a list of images",
    )
    require((shape or not hasattr(item, "shape") or item.shape) and len(item), f"{name} is empty")
    indexed.are_images([shape], False, account)
    return indexed.indexable(item, name)


def specs_of(sources: Iterable[Any]) -> list[str]:
    """The paths and TFDS names among some sources, in full and sorted."""
    named = {os.fspath(s) for s in sources if isinstance(s, str | os.PathLike)}
    far = {spec for spec in named if spec.startswith("tfds:") or storage.is_remote(spec)}
    return sorted(far | {os.path.abspath(os.path.expanduser(spec)) for spec in named - far})


def list_images(
    sources: Any,
    *,
    frame_rate: float = 1.0,
    together: bool = False,
    tick: Callable[[], object] = lambda: None,
) -> Manifest:
    """List one source or several. Paths are sorted, so their order has no effect.

    With `together`, all hosts make this call and share the fetching of what is in object stores.
    Only `sharing.decode` can then read the images. `tick` is called now and then.
    """
    if isinstance(sources, Manifest):
        return sources
    require(frame_rate > 0, f"the frame rate is {frame_rate}; choose a positive one")
    account = Account()
    sources = list(sources) if isinstance(sources, Iterator | set) else sources
    several = isinstance(sources, list | tuple) and not _are_images(sources, account)
    sources = list(sources) if several else [sources]
    require(sources, f"there is no source; give {KINDS}")
    specs, copies = specs_of(sources), contextlib.ExitStack()
    weakref.finalize(account, copies.close)  # the manifest keeps the account
    walk = Walk(account, frame_rate, specs, tick)
    stored = [spec for spec in specs if storage.is_remote(spec) and not spec.startswith("tfds:")]
    fetched = _fetched(stored, walk, copies, together)
    given: dict[str, list[Source]] = {}
    for are_files, run in itertools.groupby(
        specs, lambda spec: os.path.exists(spec) and not os.path.isdir(spec)
    ):
        if are_files:
            given |= _loose(list(run), walk)
        else:
            given |= {spec: _named(spec, walk, fetched) for spec in run}
    for item in (s for s in sources if not isinstance(s, str | os.PathLike)):
        name = f"<{type(item).__name__} {len(given)}>"
        given[name] = [_in_memory(item, name, account)]
    if not given:
        _require_images(specs[0], [], account)
    return Manifest(specs, given, account)
