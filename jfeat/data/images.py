"""One image: from a file or an array to upright 8-bit pixels, and to a thumbnail."""

import contextlib
import io
import os
import struct
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms, PngImagePlugin

from jfeat import storage
from jfeat.data import kinds, pixels
from jfeat.errors import InputError, reason, require

_widening = threading.Lock()


class Geometry(NamedTuple):
    """A thumbnail fits `short` by `long` either way up, and its short side is at least `least`."""

    short: int
    long: int
    least: int
    channels: int


class Picture(NamedTuple):
    pixels: np.ndarray  # upright, uint8
    sides: tuple[int, int]  # the original's, the shorter first
    more: bool  # whether the file has further frames


def check_bytes(size: int) -> None:
    require(size, "the file is empty")
    require(size <= kinds.MOST_BYTES, f"it has {size:,} bytes; the limit is {kinds.MOST_BYTES:,}")


def _from_numbers(values: np.ndarray) -> Image.Image:
    return pixels.to_image(pixels.to_bytes(pixels.channels_last(values)))


def _first_page(file: IO[bytes]) -> Image.Image:
    from jfeat.data import tiff

    places = tiff.pages(file)[0]
    ((_, image),) = tiff.read(places[:1], file, [0])
    if isinstance(image, Exception):
        raise image
    image = pixels.to_image(image) if isinstance(image, np.ndarray) else image
    vars(image)["is_animated"] = len(places) > 1  # as Pillow marks a file of several frames
    return image


def _heif(file: IO[bytes]) -> Image.Image:
    try:
        from pillow_heif import HeifImageFile
    except ImportError:
        raise InputError(
            "it is a HEIC photo; install jfeat's heic extra, or: pip install pillow-heif"
        ) from None
    return HeifImageFile(file)


def _parse(file: IO[bytes]) -> Image.Image:
    kind = kinds.sniff(head := file.read(kinds.HEAD))
    file.seek(0)
    if kind == "npy":
        return _from_numbers(np.load(file))
    if kind == "tiff":
        return _first_page(file)
    try:
        image = _heif(file) if kind == "heif" else Image.open(file, formats=kinds.FORMATS)
    except Image.UnidentifiedImageError:
        raise InputError("Pillow does not know its format; convert it to JPEG or PNG") from None
    pixels.check_size(*image.size)
    if image.format == "PNG" and head[24] == 16:  # Pillow would keep the top 8 bits of a colour
        from imagecodecs import png_decode

        image.load()
        file.seek(0)
        info, image = image.info, _from_numbers(png_decode(file.read()))
        image.info = {name: value for name, value in info.items() if name != "transparency"}
    return image


@contextlib.contextmanager
def _open(raw: Any) -> Iterator[Image.Image]:
    if isinstance(raw, Image.Image | np.ndarray):  # an array has had `pixels.to_bytes`
        yield raw if isinstance(raw, Image.Image) else pixels.to_image(raw)
        return
    with io.BytesIO(raw) if isinstance(raw, bytes) else storage.open_file(raw) as file:
        check_bytes(file.seek(0, os.SEEK_END))
        file.seek(0)
        yield _parse(file)


def _as_shown(image: Image.Image, mode: str) -> Image.Image:
    """8-bit pixels as a viewer shows them, on a white page."""
    if image.mode[0] in "IF":
        image = _from_numbers(np.asarray(image))
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        screen = ImageCms.createProfile("sRGB")
        image = (
            ImageCms.profileToProfile(image, io.BytesIO(profile), screen, outputMode="RGB") or image
        )
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def _scale(size: tuple[int, int], geometry: Geometry) -> float:
    short, long = sorted(size)
    return max(min(1, geometry.short / short, geometry.long / long), geometry.least / short)


def _fitted(
    image: Image.Image, extent: Sequence[float], size: Sequence[float], longest: int
) -> Image.Image:
    """The part `extent` of an image, scaled to `size`. A very long one loses its ends."""
    width, height = (min(round(side), longest) for side in size)
    if image.size == (width, height):
        return image
    x, y = (e * max(1 - longest / side, 0) / 2 for e, side in zip(extent, size, strict=True))
    box = (x, y, extent[0] - x, extent[1] - y)
    return image.resize((width, height), Image.Resampling.BILINEAR, box, reducing_gap=3)


def _decode(raw: Any, channels: int, geometry: Geometry | None) -> Picture:
    mode = "L" if channels == 1 else "RGB"
    with _open(raw) as opened:
        sides, is_photo = (min(opened.size), max(opened.size)), opened.format in ("JPEG", "MPO")
        scale = _scale(opened.size, geometry) if geometry else 1
        size, drafted = (opened.width * scale, opened.height * scale), None
        if is_photo and opened is not raw:
            drafted = opened.draft(mode, (round(size[0]), round(size[1])))
        more = not is_photo and getattr(opened, "is_animated", False)
        opened.load()
        turn = None
        if not opened.info.keys().isdisjoint(("exif", "xmp", "Raw profile type exif")):
            with contextlib.suppress(SyntaxError, ValueError, TypeError, struct.error):
                turn = pixels.UPRIGHT.get(opened.getexif().get(ExifTags.Base.Orientation, 1))
        is_mask = not (is_photo or isinstance(raw, np.ndarray)) and opened.getextrema() == (0, 1)
        image = opened.point(lambda v: 255 * v) if is_mask and opened.mode == "L" else opened
        image = _as_shown(image, mode)
        if geometry and drafted:
            image = _fitted(image, drafted[1][2:], size, geometry.long)
        elif geometry:
            image = _fitted(image, image.size, [side * scale for side in image.size], geometry.long)
        return Picture(np.asarray(image if turn is None else image.transpose(turn)), sides, more)


def _decode_any(*arguments: Any) -> Picture:
    """Pillow's limits on pixels and PNG metadata are lower than jfeat's, and belong to the whole
    process. So they are widened only while an image that needs it is read."""
    try:
        return _decode(*arguments)
    except (Image.DecompressionBombError, ValueError) as error:
        if isinstance(error, ValueError) and "MAX_TEXT_CHUNK" not in str(error):
            raise
    with _widening:
        before = Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK
        Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = pixels.MOST_PIXELS, 2**25
        try:
            return _decode(*arguments)
        except Image.DecompressionBombError:
            raise InputError(
                f"it has more than the limit of {pixels.MOST_PIXELS:,} pixels"
            ) from None
        finally:
            Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = before


def thumbnail(raw: Any, geometry: Geometry) -> Picture:
    """Of a path, bytes, a Pillow image, or uint8 [h, w, channels]."""
    return _decode_any(raw, geometry.channels, geometry)


def whole(raw: Any, channels: int) -> np.ndarray:
    """All the pixels of what `thumbnail` takes."""
    return _decode_any(raw, channels, None).pixels


def read_image(path: str | os.PathLike[str], *, colour: bool = False) -> np.ndarray:
    """An image file as upright uint8 pixels: grey [h, w], or [h, w, 3] in colour."""
    try:
        with warnings.catch_warnings(action="ignore"):  # about metadata that is not used
            return whole(os.fspath(path), 3 if colour else 1)
    except Exception as error:  # decoders raise many kinds
        raise InputError(f"cannot read {path}: {reason(error)}") from error
