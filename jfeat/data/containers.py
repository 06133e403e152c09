"""One walk through folders, archives, arrays, TIFFs and videos, however they lie in each other."""

import collections
import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any

from PIL import Image

from jfeat import outputs
from jfeat.data import archives, images, indexed, kinds, members, npy, pixels, video
from jfeat.data.account import Account
from jfeat.data.archives import Archive
from jfeat.data.source import Contents, Entry, Found, Item, at_once
from jfeat.errors import InputError, reason, require

NESTING = 4  # archives within each other
OBLONG = 8  # an array whose sides differ by more is a table, such as of labels or boxes

_LABELS = re.compile(
    r"((.*[_. -])?(label|mask|target)s?([_. -].*)?|((train|test|val\w*)_)?y(_(train|test|val\w*))?)"
    r"\.npy",
    re.IGNORECASE,
)


def images_first(found: list[Found]) -> list[Found]:
    return sorted(found, key=lambda each: (each.contents is not None, each.name))


def _opens(entry: Entry) -> bool:
    with entry.open() as file:
        try:
            Image.open(file, formats=kinds.FORMATS)
        except Image.DecompressionBombError:
            return not kinds.is_side_file(entry.name)
        except Exception:  # parsers raise many kinds
            return False
    return True


def _archive(kind: str, name: str, file: IO[bytes]) -> Callable[[IO[bytes]], Archive]:
    if kind not in archives.COMPRESSORS:
        return archives.Zip if kind == "zip" else archives.Tar
    inner = os.path.splitext(os.path.basename(name))[0]
    with archives.unpacked(file, kind) as stream:
        if kinds.sniff(stream.read(kinds.HEAD)) == "tar" or kinds.suffix(inner) == ".tar":
            return functools.partial(archives.Tar, compressor=kind)
    return functools.partial(archives.Packed, compressor=kind, name=inner)


def _read_planes(file: IO[bytes], numbers: Sequence[int]) -> Iterator[Item]:
    return indexed.read(npy.mapped(file), numbers)


class Walk:
    """Finds the images among entries, and enters everything else in `account`.

    The files that are `named` are meant to be used, whatever they look like.
    """

    def __init__(
        self,
        account: Account,
        frame_rate: float,
        named: Iterable[str] = (),
        tick: Callable[[], object] = lambda: None,
    ) -> None:
        self.account, self.frame_rate, self._named = account, frame_rate, set(named)
        self._allowance, self._tick, self._met = archives.Allowance(0), tick, 0

    def through(self, entries: Iterable[Entry], depth: int = 0) -> list[Found]:
        return self.settled(self.each(entries, depth))

    def each(self, entries: Iterable[Entry], depth: int = 0) -> list[Found]:
        """What each entry is, judged by itself."""
        found: list[Found] = []
        for entry in entries:
            self._met += 1
            if self._met % 1024 == 0 or entry.size > 2**24:
                self._tick()
            if depth == 0:
                self._allowance = archives.Allowance(entry.size)
            if found and entry.key == found[-1].key:  # links to one file follow each other
                found.append(found[-1]._replace(name=entry.name))
            elif judged := self._judged(entry, depth):
                found.append(judged)
        return found

    def _judged(self, entry: Entry, depth: int) -> Found | None:
        account = self.account
        unused, side = len(account.unused), account.side
        try:
            found = self._identify(entry, depth)
        except Exception as error:  # readers raise many kinds
            if isinstance(error, archives.Excess) and depth:
                raise
            while len(account.unused) > unused:  # the whole file is unused, not some parts
                account.unused.popitem()
            account.side = side
            if kinds.suffix(entry.name) in kinds.IMAGES:
                return Found(entry.name, entry.key, entry.stamp, fault=reason(error))
            account.unused[entry.name] = reason(error)
            return None
        account.side += found is None
        return found

    def _identify(self, entry: Entry, depth: int) -> Found | None:
        """None for a side file. An error says why any other is not used."""
        if isinstance(entry.head, Exception):
            raise entry.head
        name, suffix, kind = entry.name, kinds.suffix(entry.name), kinds.sniff(entry.head)
        found = Found(name, entry.key, entry.stamp)
        if outputs.is_signed(entry.head) and name not in self._named:
            return None
        if kind == "image" and suffix not in kinds.IMAGES and not _opens(entry):
            kind = None  # a caption may well begin with "BM"
        if kind in ("image", "heif"):
            images.check_bytes(entry.size)
            return found
        require(
            kind != "raw" and suffix not in kinds.RAW,
            "it is a camera raw file; export it as JPEG or TIFF",
        )
        if kind == "npy":
            return self._array(found, entry, entry.head)
        kind = kind or ("tar" if suffix == ".tar" else "video" if suffix in kinds.VIDEOS else None)
        if kind is None or suffix in kinds.DOCUMENTS:
            if kinds.is_side_file(name):
                return None
            require(entry.size, "the file is empty")
            raise InputError("it is no image, archive or video that jfeat knows")
        require(depth < NESTING or kind in ("tiff", "video"), f"archives nest over {NESTING} deep")
        with entry.open() as file:
            if kind == "tiff":
                return found._replace(contents=self._pages(name, file))
            if kind == "video":
                return found._replace(contents=video.frames(file, self.frame_rate))
            opener = _archive(kind, name, file)
            inside = images_first(self.through(self._entries(name, opener(file)), depth + 1))
        return found._replace(contents=members.contents(name, opener, inside))

    def _entries(self, name: str, archive: Archive) -> Iterator[Entry]:
        seen: collections.Counter[str] = collections.Counter()
        last: Entry | None = None
        for member in archive.members(self._allowance):
            if any(map(kinds.hidden, member.name.split("/"))):
                self.account.side += 1
                continue
            seen[member.name] += 1
            own = f"{name}/{member.name}"
            if seen[member.name] > 1:  # as in joined tars
                own = f" ({seen[member.name]})".join(os.path.splitext(own))
            if member.fault:
                self.account.unused[name + member.name if member.is_part else own] = member.fault
                continue
            if last and last.key == member.key:
                yield last._replace(name=own)
                continue
            peeked: Any
            try:
                peeked = archive.peek(member.key)
            except Exception as error:  # each compressor has its own
                peeked = error, None
            yield (last := Entry(own, member.key, member.size, *peeked))

    def _pages(self, name: str, file: IO[bytes]) -> Contents | None:
        from jfeat.data import tiff

        places, previews, fault = tiff.pages(file)
        self.account.side += previews
        if fault:
            self.account.unused[f"{name}[{places[-1] + 1}:]"] = fault
        read = functools.partial(tiff.read, places)
        return Contents([f"[{i}]" for i in places], read, at_once(read)) if places[1:] else None

    def _array(self, found: Found, entry: Entry, head: bytes) -> Found | None:
        if b"\n" not in head.partition(b"}")[2]:  # an unusually long header
            with entry.open() as file:
                head = file.read(npy.HEADER)
        shape = npy.header(head, entry.size).shape
        sides = sorted(shape)[-2:]
        is_one = len(shape) == 2 or (len(shape) == 3 and shape[2] <= 4)
        if is_one and sides[0] > 4 and sides[1] <= OBLONG * sides[0]:
            images.check_bytes(entry.size)
            return found._replace(shape=shape)
        if (is_one or len(shape) < 2) and found.name not in self._named:
            return None
        pixels.check_stack(shape)
        contents = Contents([f"[{i}]" for i in range(shape[0])], _read_planes)
        return found._replace(shape=shape, contents=contents)

    def settled(self, found: list[Found]) -> list[Found]:
        """Some arrays can only be told by the files beside them."""
        labels = {f.name for f in found if f.shape and _LABELS.fullmatch(os.path.basename(f.name))}
        why = "it is named like labels; to use it, give it by itself"
        unused = dict.fromkeys(labels - self._named if len(labels) < len(found) else (), why)
        arrays = [f for f in found if f.shape and f.name not in unused]
        if len(matrices := [f.name for f in arrays if len(f.shape) == 2]) == 1:
            unused[matrices[0]] = "it could be an image or a table; save images as [n, h, w]"
        self.account.unused |= unused
        stacks = [f for f in arrays if f.contents]
        singles = set()
        if indexed.are_images([f.shape for f in stacks], len(stacks) > 1, self.account):
            singles = {f.name for f in stacks}
        return [
            f._replace(contents=None) if f.name in singles else f
            for f in found
            if f.name not in unused
        ]
