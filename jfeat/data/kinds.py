"""What a file is, from its first bytes. Its suffix only matters if those say nothing."""

import functools
import os
import re
from collections.abc import Callable
from typing import Any

from PIL import Image

HEAD = 512  # bytes that are looked at
MOST_BYTES = 2**30  # in the file of one image
FORMATS = ("JPEG", "PNG", "GIF", "BMP", "TIFF", "WEBP", "AVIF", "PPM", "JPEG2000")  # none runs code


def _suffixes(names: str) -> frozenset[str]:
    return frozenset(f".{name}" for name in names.split())


IMAGES = _suffixes("jpg jpeg jpe jfif png gif bmp tif tiff webp avif ppm pgm pbm pnm jp2 heic heif")
VIDEOS = _suffixes("mp4 m4v mov mkv webm avi mpg mpeg mts wmv")
CONTAINERS = VIDEOS | _suffixes("tar tgz tbz2 txz gz bz2 xz zip npz npy")
RAW = _suffixes("3fr arw cr2 cr3 crw dng erf iiq kdc mos nef nrw orf pef raf rw2 sr2 srw x3f")
DOCUMENTS = _suffixes("docx xlsx pptx odt ods odp")  # which are zips
_SIDE = DOCUMENTS | _suffixes(
    "txt text caption md rst json jsonl xml xmp aae csv tsv yaml yml toml ini cls label labels "
    "html log py ipynb md5 sha256 srt vtt readme"
)
_SIDE_NAMES = re.compile(r"thumbs\.db|readme|licen[cs]e|copying|checksums?", re.IGNORECASE)

_MAGIC = re.compile(
    rb"(?P<tar>.{257}ustar)"  # first, since a tar begins with any name
    rb"|(?P<zip>PK(\x03\x04|\x05\x06|\x07\x08))|(?P<npy>\x93NUMPY)"
    rb"|(?P<gzip>\x1f\x8b\x08)|(?P<bz2>BZh[1-9])|(?P<lzma>\xfd7zXZ\0)"
    rb"|(?P<raw>II\*\0.{4}CR|.{4}ftypcrx )|(?P<tiff>II[*+]\0|MM\0[*+])"
    rb"|(?P<heif>.{4}ftyp(he[iv][cxms]|m[is]f1(?!.{4,24}avif)))"
    rb"|(?P<video>.{4}(ftyp(?!avi[fs]|m[is]f1)|moov)"
    rb"|\x1aE\xdf\xa3|RIFF.{4}AVI |\0\0\x01\xba|0&\xb2u)",
    re.DOTALL,
)


@functools.cache
def _pillow_tests() -> list[Callable[[bytes], Any]]:
    Image.init()
    return [test for name in FORMATS if name in Image.OPEN and (test := Image.OPEN[name][1])]


def sniff(head: bytes) -> str | None:
    """A name in `_MAGIC`, "image" for what else Pillow would try, or None."""
    if found := _MAGIC.match(head):
        return found.lastgroup
    return "image" if head and any(test(head) for test in _pillow_tests()) else None


def suffix(name: str) -> str:
    stem, dot, end = name.rpartition("/")[2].rpartition(".")
    return (dot + end).lower() if stem else ""


def hidden(name: str) -> bool:
    """Whether a file or folder is one that systems and tools leave behind."""
    return (name.startswith(".") and name not in (".", "..")) or name in ("__MACOSX", "@eaDir")


def is_side_file(name: str) -> bool:
    """Whether it is of a kind that goes with images, such as labels and captions."""
    return suffix(name) in _SIDE or bool(_SIDE_NAMES.fullmatch(os.path.basename(name)))
