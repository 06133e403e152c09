"""One image: from a file or an array to upright 8-bit pixels, and to a thumbnail."""

import contextlib
import io
import os
import struct
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms

from jfeat.errors import InputError, require

MOST_PIXELS = 210_000_000  # a 200-megapixel phone camera's photos fit
MOST_BYTES = 2**30  # in a file or an archive member
SUFFIXES = tuple(
    f".{suffix}"
    for suffix in (
        "jpg jpeg jpe jfif png gif bmp tif tiff webp avif ppm pgm pbm pnm jp2 heic heif"
    ).split()
)
_FORMATS = (
    "JPEG",
    "PNG",
    "GIF",
    "BMP",
    "TIFF",
    "WEBP",
    "AVIF",
    "PPM",
    "JPEG2000",
)  # none runs code

_T = Image.Transpose
_UPRIGHT = {
    2: _T.FLIP_LEFT_RIGHT,
    3: _T.ROTATE_180,
    4: _T.FLIP_TOP_BOTTOM,
    5: _T.TRANSPOSE,
    6: _T.ROTATE_270,
    7: _T.TRANSVERSE,
    8: _T.ROTATE_90,
}

if Image.MAX_IMAGE_PIXELS is not None:  # Pillow's own limit is lower, and can only be set globally
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MOST_PIXELS)


class Geometry(NamedTuple):
    """A thumbnail fits `short` by `long` either way up, and its short side is at least `least`."""

    short: int
    long: int
    least: int
    channels: int


def white_level(values: np.ndarray) -> float:
    """The value that stands for white, judged from the type and range of a sample."""
    require(values.dtype.kind in "biuf", f"pixels of type {values.dtype} are not numbers")
    if values.dtype == np.uint8:
        return 255
    low, high = float(values.min()), float(values.max())
    if values.dtype.kind in "bf" and low > -0.1 and high < 1.1:  # resampling overshoots a little
        return 1
    if values.dtype.kind in "iu" and low >= 0 and 255 < high <= 65535:
        return 65535
    require(
        low > -26 and high < 281 and (low >= 0 or high > 26),
        f"pixels range from {low:g} to {high:g}; scale them to 0-255, or to 0-1 as floats",
    )
    return 255


def to_bytes(values: np.ndarray, white: float) -> np.ndarray:
    if values.dtype == np.uint8:
        return values
    scaled = values.astype(np.float32) * (255 / white)
    require(abs(scaled - 127.5).max() < 153.5, f"pixels lie outside 0-{white:g}, unlike the rest")
    return np.rint(scaled).clip(0, 255).astype(np.uint8)


def _from_array(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[0] in (1, 3, 4) and array.shape[2] > 4:
        array = array.transpose(1, 2, 0)
    usable = array.size and (array.ndim == 2 or (array.ndim == 3 and array.shape[2] <= 4))
    require(
        usable, f"an array of shape {array.shape} is not an image; give [h, w] or [h, w, channels]"
    )
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


@contextlib.contextmanager
def _open(raw: Any) -> Iterator[Image.Image]:
    if isinstance(raw, Image.Image | np.ndarray):
        yield raw if isinstance(raw, Image.Image) else _from_array(raw)
        return
    size = len(raw) if isinstance(raw, bytes) else os.path.getsize(raw)
    require(size, "the file is empty")
    require(size <= MOST_BYTES, f"it has {size:,} bytes, and the limit is {MOST_BYTES:,}")
    # Given a path, Pillow maps a plain TIFF into memory, and garbles one that is on its side.
    with io.BytesIO(raw) if isinstance(raw, bytes) else open(raw, "rb") as file:
        try:
            image = Image.open(file, formats=_FORMATS)
        except Image.UnidentifiedImageError:
            raise InputError("Pillow does not know its format; convert it to JPEG or PNG") from None
        except Image.DecompressionBombError:
            raise InputError(f"it has more than the limit of {MOST_PIXELS:,} pixels") from None
        width, height = image.size
        require(
            width * height <= MOST_PIXELS,
            f"it is {width:,} x {height:,}, and the limit is {MOST_PIXELS:,} pixels",
        )
        yield image


def _as_shown(image: Image.Image, mode: str) -> Image.Image:
    """8-bit pixels as a viewer shows them, on a white page."""
    if image.mode[0] in "IF":
        values = np.asarray(image)
        white = white_level(values) if image.mode == "F" else 65535
        clear = values == image.info.get("transparency", -1)
        image = Image.fromarray(np.where(clear, np.uint8(255), to_bytes(values, white)))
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


def _decode(raw: Any, channels: int, geometry: Geometry | None) -> tuple[np.ndarray, bool]:
    mode = "L" if channels == 1 else "RGB"
    with _open(raw) as opened:
        scale = _scale(opened.size, geometry) if geometry else 1
        size, drafted = (opened.width * scale, opened.height * scale), None
        if opened.format in ("JPEG", "MPO") and opened is not raw:
            drafted = opened.draft(mode, (round(size[0]), round(size[1])))
        opened.load()  # which also turns a TIFF upright
        turn = None
        if not opened.info.keys().isdisjoint(("exif", "xmp", "Raw profile type exif")):
            with contextlib.suppress(SyntaxError, ValueError, TypeError, struct.error):
                turn = _UPRIGHT.get(opened.getexif().get(ExifTags.Base.Orientation, 1))
        image = _as_shown(opened, mode)
        if geometry and drafted:
            image = _fitted(image, drafted[1][2:], size, geometry.long)
        elif geometry:
            image = _fitted(image, image.size, [side * scale for side in image.size], geometry.long)
        return np.asarray(image if turn is None else image.transpose(turn)), scale > 1


def thumbnail(raw: Any, geometry: Geometry) -> tuple[np.ndarray, bool]:
    """Upright uint8 pixels of a path, bytes, uint8 array or Pillow image, and whether it grew."""
    return _decode(raw, geometry.channels, geometry)


def reason(error: BaseException) -> str:
    """One line on why something could not be read."""
    return " ".join(
        (getattr(error, "strerror", None) or str(error) or type(error).__name__).split()
    )


def read_image(path: str | os.PathLike[str], *, colour: bool = False) -> np.ndarray:
    """An image file as upright uint8 pixels: grey [h, w], or [h, w, 3] in colour."""
    try:
        with warnings.catch_warnings(action="ignore"):  # about metadata that is not used
            return _decode(path, 3 if colour else 1, None)[0]
    except Exception as error:  # decoders raise many kinds
        raise InputError(f"cannot read {path}: {reason(error)}") from error
