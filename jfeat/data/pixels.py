"""From numbers to 8-bit pixels: their layout, and the values that stand for black and white."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from jfeat.errors import require

MOST_PIXELS = 210_000_000  # a 200-megapixel phone camera's photos fit
OVERSHOOT = 0.1  # of white, by which resampling or a subtracted dark frame may leave it
FILLED = 1 / 8  # of a usual range that values must span; less would be under 32 grey levels
STRAY = 5e-4  # the share of values at each end that may be hot or dead pixels

_T = Image.Transpose
UPRIGHT = {  # by EXIF orientation
    2: _T.FLIP_LEFT_RIGHT,
    3: _T.ROTATE_180,
    4: _T.FLIP_TOP_BOTTOM,
    5: _T.TRANSPOSE,
    6: _T.ROTATE_270,
    7: _T.TRANSVERSE,
    8: _T.ROTATE_90,
}


class Levels(NamedTuple):
    black: float
    white: float


_FLOATS = [Levels(*ends) for ends in [(0, 1), (-0.5, 0.5), (-1, 1), (0, 255), (-127.5, 127.5)]]
_INTEGERS = [Levels(0, 1), Levels(-1, 1)] + [
    Levels(start, start + 2**bits - 1) for bits in range(8, 65) for start in (0, -(2 ** (bits - 1)))
]


def check_size(width: int, height: int) -> None:
    require(
        width * height <= MOST_PIXELS,
        f"it is {width:,} x {height:,}, and the limit is {MOST_PIXELS:,} pixels",
    )


def is_image(shape: tuple[int, ...]) -> bool:
    """Whether this is the shape of one image. [3, h, w] could also be three grey ones."""
    return len(shape) == 2 or (len(shape) == 3 and (shape[2] <= 4 or shape[0] in (1, 3, 4)))


def check_stack(shape: tuple[int, ...]) -> None:
    require(
        (len(shape) == 4 or (len(shape) == 3 and shape[2] > 4)) and 0 not in shape[1:],
        f"its shape is {shape}; give images as [n, h, w] or [n, h, w, channels]",
    )
    require(
        is_image(shape[1:]),
        f"its shape is {shape}, which could be clips or bands; reshape it to [n, h, w] to make "
        "each plane an image, or keep 1 or 3 channels",
    )


def channels_last(array: np.ndarray) -> np.ndarray:
    """One image as [h, w, channels]."""
    array = array[0] if array.ndim == 4 and len(array) == 1 else array
    require(
        array.size and is_image(array.shape),
        f"an array of shape {array.shape} is not an image; give [h, w] or [h, w, channels]",
    )
    require(np.can_cast(array.dtype, float, "same_kind"), f"{array.dtype} pixels are not numbers")
    first = array.ndim == 3 and array.shape[2] > 4
    array = np.atleast_3d(array.transpose(1, 2, 0) if first else array)
    check_size(*array.shape[1::-1])
    require(
        array.dtype.kind in "biu" or np.isfinite(array).all(),
        "it holds NaN or infinity; replace those",
    )
    return array


def _colours(image: np.ndarray) -> np.ndarray:
    return image[..., :-1] if image.shape[2] in (2, 4) else image


def _usual(dtype: np.dtype[Any], low: float, high: float) -> Levels | None:
    """The narrowest range in common use that holds these values."""
    whole = dtype.kind in "biu"
    for black, white in _INTEGERS if whole else _FLOATS:
        room = OVERSHOOT * white
        if black - room < low and high <= white + (0 if whole else room) and (low < 0 or not black):
            return Levels(black, white)
    return None


def levels_of(images: Iterable[np.ndarray]) -> Levels | None:
    """One scale for images [h, w, channels] of one type: a usual range if they make use of one,
    and otherwise from their darkest values to their brightest."""
    low, high, sample = np.inf, -np.inf, []
    for image in map(_colours, images):
        low, high = min(low, float(image.min())), max(high, float(image.max()))
        if image.dtype == np.uint8 and high > 1:
            return Levels(0, 255)
        step = int((image.size / 2**14) ** 0.5) | 1
        sample.append(image[::step, ::step].astype(float).ravel())
    if not sample:
        return None
    ends = np.quantile(np.concatenate(sample), [STRAY, 1 - STRAY], method="nearest")
    dark, bright = map(float, ends)
    dark, bright = (dark, bright) if dark < bright else (low, high)  # a few stars are no strays
    usual = _usual(image.dtype, low, high)
    if dark == bright:
        return usual or Levels(min(low, 0), max(high, 0))
    filled = usual and bright - dark >= FILLED * (usual.white - usual.black)
    return usual if usual and filled else Levels(float(dark), float(bright))


def _scaled(values: np.ndarray, levels: Levels) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):
        if levels.black == 0 and 1e-30 < levels.white < 1e30:
            return values.astype(np.float32) * (255 / levels.white)
        return (values.astype(float) - levels.black) / (levels.white - levels.black) * 255


def to_bytes(image: np.ndarray, shared: Levels | None = None) -> np.ndarray:
    """An image [h, w, channels] in uint8. It gets a scale of its own unless it fits `shared`."""
    levels = shared or levels_of([image])
    assert levels
    if image.dtype == np.uint8 and levels.white == 255:
        return image
    scaled = _scaled(_colours(image), levels)
    if shared and np.mean(np.abs(scaled - 127.5) > 255 * (0.5 + OVERSHOOT)) > 0.05:
        return to_bytes(image)
    if scaled.shape != image.shape:
        alpha = image[..., -1:]
        opacity = _usual(image.dtype, float(alpha.min()), float(alpha.max())) or levels
        scaled = np.concatenate([scaled, _scaled(alpha, opacity)], axis=2)
    return np.rint(np.nan_to_num(scaled)).clip(0, 255).astype(np.uint8)


def to_image(image: np.ndarray) -> Image.Image:
    """From uint8 [h, w, channels]."""
    return Image.fromarray(image[..., 0] if image.shape[2] == 1 else image)


def spread(count: int, most: int = 256) -> list[int]:
    """The images of a stack that its scale is judged from."""
    return np.linspace(0, count - 1, min(count, most)).astype(int).tolist()
