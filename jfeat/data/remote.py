"""Listing what lies in an object store, so that each byte is fetched once, by one host."""

import contextlib
import functools
import shutil
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jfeat import cache, storage
from jfeat.data import kinds
from jfeat.data.account import Account
from jfeat.data.containers import Walk
from jfeat.data.folders import remote_stamp
from jfeat.data.source import Contents, Entry, Found

REQUEST = 2**16  # bytes that take as long to read as a request does


class Object(NamedTuple):
    path: str
    size: int
    stamp: str


def objects(spec: str, account: Account) -> list[Object]:
    """One object in a store, or all those under a prefix."""
    store, root = storage.store_of(spec)
    store.invalidate_cache()
    listed = store.find(root, detail=True) if store.isdir(root) else {root: store.info(root)}
    keys = sorted(key for key in listed if not key.endswith("/"))
    visible = [key for key in keys if not any(map(kinds.hidden, key[len(root) :].split("/")))]
    account.side += len(keys) - len(visible)
    start, skip = spec.rstrip("/"), len(root.rstrip("/"))
    return [Object(start + k[skip:], listed[k]["size"], remote_stamp(listed[k])) for k in visible]


def _heads(some: list[Object]) -> Iterator[Any]:
    for start in range(0, len(some), 1024):
        batch = some[start : start + 1024]
        heads: dict[str, Any] = {}
        for scheme in storage.STORES:  # no range fits an empty object
            if paths := [each.path for each in batch if each.size and each.path.startswith(scheme)]:
                store = storage.store_of(paths[0])[0]
                heads |= dict(zip(paths, store.cat_ranges(paths, 0, kinds.HEAD), strict=True))
        yield from (heads.get(each.path, b"") for each in batch)


def _entries(some: list[Object], held: contextlib.ExitStack) -> Iterator[Entry]:
    """A container is read twice, to list it and to decode it. So it is copied, while that takes
    under half of the free disk. An entry's key is where to read it."""
    folder, room = held.enter_context(cache.scratch()), shutil.disk_usage(cache.folder()).free // 2
    for number, (each, head) in enumerate(zip(some, _heads(some), strict=True)):
        place = each.path
        is_image = isinstance(head, Exception) or kinds.sniff(head) in (
            None,
            "image",
            "heif",
            "raw",
        )
        if each.size < room and not is_image:
            place, room = str(folder / str(number)), room - each.size
            store, inner = storage.store_of(each.path)
            store.get_file(inner, place)
        opener = functools.partial(storage.open_file, place)
        yield Entry(each.path, place, each.size, head, opener, each.stamp)


def _elsewhere(*_: Any) -> Any:
    raise RuntimeError("another host reads this file")


def walked(
    listed: list[Object], walk: Walk, held: contextlib.ExitStack, together: bool
) -> dict[str, Found]:
    """What `walk` finds in each object, by its path. Copies last as long as `held`.

    `together`, each host takes an equal share of the bytes, and tells the others what it found.
    """
    listed = sorted(set(listed))
    if not together:
        return {each.name: each for each in walk.each(_entries(listed, held))}
    from jfeat.parallel import hosts

    index, count = hosts.place()
    sizes = np.array([each.size + REQUEST for each in listed], np.float64)
    readers = (np.cumsum(sizes) - sizes / 2) * count // sizes.sum()
    own, account = [listed[i] for i in np.flatnonzero(readers == index)], walk.account
    side, account.side = account.side, 0
    mine = {f.name: f._replace(reader=index) for f in walk.each(_entries(own, held))}
    told = [
        (f.name, f.stamp, f.contents and f.contents.names, f.shape, f.fault) for f in mine.values()
    ]
    reports, account.side, found = hosts.collect([told, account.unused, account.side]), side, {}
    for reader, (files, unused, side) in enumerate(reports):
        account.unused |= unused
        account.side += side
        for name, stamp, names, shape, fault in files:
            contents = None if names is None else Contents(names, _elsewhere)
            found[name] = Found(name, name, stamp, contents, tuple(shape), fault, reader)
    return found | mine
