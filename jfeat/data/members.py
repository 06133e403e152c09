"""Reading the images that a walk found in an archive."""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any

from jfeat import storage
from jfeat.data import archives
from jfeat.data.archives import Archive
from jfeat.data.source import JOB, Contents, Found, Item, Read, Reading, attempt
from jfeat.errors import require

Format = Callable[[IO[bytes]], Archive]
# Members in the archive's own order, since a compressed one can only be read forwards. Each has
# the numbers that its own images go by: several, if there are links to it.
Wanted = list[tuple[Found, dict[int, list[int]]]]


def _wanted(found: list[Found], numbers: Sequence[int]) -> Wanted:
    starts = [0, *itertools.accumulate(each.count for each in found)]
    by_key: dict[Any, tuple[Found, dict[int, list[int]]]] = {}
    for number in numbers:
        place = bisect.bisect_right(starts, number) - 1
        _, own = by_key.setdefault(found[place].key, (found[place], {}))
        own.setdefault(number - starts[place], []).append(number)
    return [by_key[key] for key in sorted(by_key)]


def _items(opener: Format, wanted: Wanted, file: IO[bytes], _: Sequence[int]) -> Iterator[Item]:
    archive = opener(file)

    def whole(member: Found, _: int) -> bytes:
        require(not member.fault, str(member.fault))
        return archive.read(member.key)

    def seekable(member: Found) -> Any:
        return archives.seekable(archive.open(member.key))

    for start, size, *_rest in (member.key for member, _ in wanted[:JOB]):
        storage.request(file, start, min(size + archives.MEMBER, 2**22))
    for member, own in wanted:
        items: Iterable[Item] = attempt(functools.partial(whole, member), own)
        if member.contents:
            items = Reading(functools.partial(seekable, member), member.contents.read, sorted(own))
        yield from ((number, raw) for inner, raw in items for number in own[inner])


def _read(opener: Format, found: list[Found], file: IO[bytes], numbers: Sequence[int]) -> Any:
    return _items(opener, _wanted(found, numbers), file, numbers)


def _share(
    opener: Format, found: list[Found], numbers: Sequence[int]
) -> Iterator[tuple[Read, Sequence[int]]]:
    some: Wanted = []
    held: list[int] = []
    for member, own in _wanted(found, numbers):
        some.append((member, own))
        held += itertools.chain(*own.values())
        if len(held) >= JOB // 2:
            yield functools.partial(_items, opener, some), held
            some, held = [], []
    if some:
        yield functools.partial(_items, opener, some), held


def contents(name: str, opener: Format, found: list[Found]) -> Contents:
    """Decoders read a zip or a plain tar for themselves, unless one member would hold them up."""
    names = [own[len(name) :] for member in found for own in member.names]
    shared = opener in (archives.Zip, archives.Tar) and all(f.count <= 16 * JOB for f in found)
    share = functools.partial(_share, opener, found) if shared else None
    return Contents(names, functools.partial(_read, opener, found), share)
