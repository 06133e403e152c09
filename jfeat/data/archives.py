"""Tars, zips and compressed files, each as members that can be listed and opened."""

import abc
import contextlib
import functools
import importlib
import io
import posixpath
import shutil
import struct
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any, NamedTuple, cast

from jfeat import cache, storage
from jfeat.data.kinds import HEAD
from jfeat.data.source import Opener
from jfeat.errors import InputError, reason, require

COMPRESSORS = ("gzip", "bz2", "lzma")  # as `kinds.sniff` and the standard library name them
EXPANSION, GRACE = 100, 2**28  # a file may unpack to this many times its size, and these bytes
AHEAD = 64  # members whose first bytes are requested at once
MEMBER = 4096  # bytes that a member counts for at least


class Excess(Exception):
    """An archive unpacks to more than its `Allowance`."""


class Allowance:
    """What one file may unpack to, with all the archives inside it."""

    def __init__(self, size: int) -> None:
        self._most = self._left = GRACE + EXPANSION * size

    def spend(self, size: int) -> None:
        self._left -= size
        if self._left < 0:
            raise Excess(
                f"it unpacks to more than {self._most / 1e6:,.0f} MB, the limit for a file of its "
                "size; if you trust it, unpack it first"
            )


class Member(NamedTuple):
    name: str  # within the archive
    key: Any = None  # members are read in the order of their keys, which begin (offset, bytes)
    size: int = 0
    fault: str | None = None
    is_part: bool = False  # a damaged stretch, and no file


class Archive(abc.ABC):
    @abc.abstractmethod
    def members(self, allowance: Allowance) -> Iterator[Member]: ...

    @abc.abstractmethod
    def open(self, key: Any) -> IO[bytes]: ...

    def read(self, key: Any) -> bytes:
        return self.open(key).read()

    def peek(self, key: Any) -> tuple[bytes, Opener]:
        """A member's first bytes, and a way to all of it while no other has been read."""
        stream = self.open(key)
        head = stream.read(HEAD)
        return head, functools.partial(seekable, stream, head)


class _Slice(io.RawIOBase):
    def __init__(self, file: IO[bytes], start: int, size: int, seeks: bool) -> None:
        self._file, self._start, self._size, self._at, self._seeks = file, start, size, 0, seeks

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._seeks

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = max(offset + (0, self._at, self._size)[whence], 0)
        return self._at

    def read(self, size: int | None = -1) -> bytes:
        left = max(self._size - self._at, 0)
        self._file.seek(self._start + self._at)
        data = self._file.read(left if size is None or size < 0 else min(size, left))
        self._at += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        data = self.read(len(view))
        view[: len(data)] = data
        return len(data)


@contextlib.contextmanager
def spooled(stream: IO[bytes], head: bytes = b"") -> Iterator[IO[bytes]]:
    """A copy of what is left of a stream, behind what was read from it."""
    with tempfile.SpooledTemporaryFile(2**25, dir=str(cache.folder())) as file:
        file.write(head)
        shutil.copyfileobj(stream, file)
        file.seek(0)
        yield file


@contextlib.contextmanager
def seekable(stream: IO[bytes], head: bytes = b"") -> Iterator[IO[bytes]]:
    """A member from its start. Going back in a compressed one would unpack everything again."""
    if isinstance(stream, _Slice) and stream.seekable():
        stream.seek(0)
        yield stream
    else:
        with spooled(stream, head) as file:
            yield file


def unpacked(file: IO[bytes], compressor: str) -> IO[bytes]:
    file.seek(0)
    return importlib.import_module(compressor).open(file)


class Packed(Archive):
    """A compressed file, as an archive of one."""

    def __init__(self, file: IO[bytes], compressor: str, name: str) -> None:
        self._open, self._name = functools.partial(unpacked, file, compressor), name

    def members(self, allowance: Allowance) -> Iterator[Member]:
        with self._open() as stream:
            while piece := stream.read(2**20):
                allowance.spend(len(piece))
            size = stream.tell()
        yield Member(self._name, (0, size), size)

    def open(self, key: Any) -> IO[bytes]:
        return self._open()


class Zip(Archive):
    """A member's key says all that it takes to read it, so only listing parses the directory."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def members(self, allowance: Allowance) -> Iterator[Member]:
        try:
            listed = zipfile.ZipFile(self._file).infolist()
        except zipfile.BadZipFile as error:
            raise InputError(f"the zip is cut or damaged ({error}); copy it again") from None
        allowance.spend(sum(member.file_size + MEMBER for member in listed))
        listed.sort(key=lambda member: member.header_offset)
        for place, m in enumerate(listed):
            for later in listed[place + AHEAD : place + 2 * AHEAD] if place % AHEAD == 0 else ():
                storage.request(self._file, later.header_offset, 4 * HEAD)
            if not (name := m.filename.replace("\\", "/")).endswith("/"):
                key = m.header_offset, m.compress_size, m.file_size, m.compress_type, m.CRC
                fault = "it is encrypted; unpack the zip first" if m.flag_bits & 1 else None
                yield Member(name, key, m.file_size, fault)

    def _start(self, key: Any) -> int:
        """Go to a member's data."""
        self._file.seek(key[0])
        magic, name, extras = struct.unpack("<4s22xHH", self._file.read(30))
        require(magic == b"PK\x03\x04", "the zip is damaged here; copy it again")
        return self._file.seek(key[0] + 30 + name + extras)

    def open(self, key: Any) -> IO[bytes]:
        m = zipfile.ZipInfo("its contents")
        _, m.compress_size, m.file_size, m.compress_type, m.CRC = key
        stored: Any = _Slice(self._file, self._start(key), m.compress_size, False)
        return cast(IO[bytes], zipfile.ZipExtFile(stored, "r", m))

    def read(self, key: Any) -> bytes:
        _, stored, size, method, checksum = key
        if method != zipfile.ZIP_DEFLATED or stored > 2 * size:
            return super().read(key)
        from imagecodecs import deflate_decode  # three times as fast as zlib

        self._start(key)
        data = bytes(deflate_decode(self._file.read(stored), raw=True, out=size))
        require(zlib.crc32(data) == checksum, "its checksum is wrong; copy the zip again")
        return data

    def peek(self, key: Any) -> tuple[bytes, Opener]:
        """Without a stream, which costs more to set up than these few bytes do to unpack."""
        if key[3] == zipfile.ZIP_DEFLATED:
            self._start(key)
            head = zlib.decompressobj(-15).decompress(self._file.read(2 * HEAD), HEAD)
            if len(head) == min(key[2], HEAD):
                return head, lambda: spooled(self.open(key))
        return super().peek(key)


class Tar(Archive):
    """It is read past end marks, which `cat` leaves between tars, and past damage."""

    def __init__(self, file: IO[bytes], compressor: str | None = None) -> None:
        self._file, self._seeks = unpacked(file, compressor) if compressor else file, not compressor

    def open(self, key: Any) -> IO[bytes]:
        return cast(IO[bytes], _Slice(self._file, key[0], key[1], self._seeks))

    def _headers(self, allowance: Allowance, damage: dict[int, str]) -> Iterator[tarfile.TarInfo]:
        before, at = "start", 0  # what the last block was, and where

        class Header(tarfile.TarInfo):
            """`tarfile` passes over bad blocks in silence, so each is noted here."""

            @classmethod
            def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
                nonlocal before, at
                allowance.spend(MEMBER)
                at = archive.offset
                try:
                    found, before = super().fromtarfile(archive), "member"
                    return found
                except tarfile.HeaderError as error:
                    now = type(error).__name__
                    if now == "EmptyHeaderError" and before == "member":
                        damage[at] = "the tar ends without its end mark, so it may be cut"
                    elif now not in ("EmptyHeaderError", "EOFHeaderError") and now != before:
                        damage[at] = f"the tar is damaged here ({error})"
                    before = before if before == "InvalidHeaderError" else now
                    raise

            def _proc_member(self, archive: tarfile.TarFile) -> Any:
                most = 2**20 if self.type in b"xgXLK" else 2**62  # these are read into memory
                require(0 <= self.size <= most, "a header is too long")
                return super()._proc_member(archive)  # type: ignore[misc]

        try:
            self._file.seek(0)
            archive = tarfile.TarFile(fileobj=self._file, tarinfo=Header, ignore_zeros=True)
            while (member := archive.next()) is not None:
                archive.members.clear()  # type: ignore[attr-defined]  # else it keeps every header
                require(
                    archive.offset >= member.offset_data and member.size >= 0, "a size is wrong"
                )
                allowance.spend(member.size)
                yield member
        except Excess:
            raise
        except Exception as error:  # each compressor has its own
            damage[at] = f"the tar breaks off here ({reason(error)})"

    def members(self, allowance: Allowance) -> Iterator[Member]:
        damage: dict[int, str] = {}
        held: dict[str, Member | str | None] = {}  # by name: a file, a link's target, or a folder
        links: list[tuple[str, Member | str | None]] = []
        for member in self._headers(allowance, damage):
            name, path = member.name.removeprefix("./"), posixpath.normpath(member.name)
            if member.isfile() and not member.issparse():
                held[path] = found = Member(name, (member.offset_data, member.size), member.size)
                yield found
            elif member.islnk() or member.issym():
                start = posixpath.dirname(path) if member.issym() else ""
                target = posixpath.normpath(posixpath.join(start, member.linkname))
                held[path] = held.get(target, target) if member.islnk() else target
                links.append((name, held[path]))
            elif member.isdir():
                held[path] = None
            else:
                yield Member(name, fault="it is a pipe, a device or sparse; pack an ordinary file")
        linked = []
        for name, leads in links:
            for _ in range(8):
                leads = held.get(leads, leads) if isinstance(leads, str) else leads
            if isinstance(leads, Member):
                allowance.spend(leads.size)
                linked.append(leads._replace(name=name))
            elif leads is not None:  # a folder's files are listed under their own names
                yield Member(name, fault="it links to nothing in the tar; pack with --dereference")
        yield from sorted(linked, key=lambda member: member.key)
        for at, why in damage.items():
            yield Member(f"[from byte {at:,}]", fault=f"{why}; copy it again", is_part=True)
