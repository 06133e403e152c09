"""The pages of a TIFF. Pillow reads ordinary pictures, and tifffile deeper ones and grey stacks."""

import contextlib
import logging
import struct
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np
import tifffile
from PIL import Image
from tifffile import PHOTOMETRIC

from jfeat.data import pixels
from jfeat.errors import InputError, reason, require


@contextlib.contextmanager
def _open(file: IO[bytes]) -> Iterator[Any]:
    """As plain pages: a microscope's metadata may name other files."""
    log, silence = logging.getLogger("tifffile"), logging.Filter("nothing")
    log.addFilter(silence)
    try:
        file.seek(0)
        plain: dict[str, Any] = {"is_ome": False, "is_scanimage": False, "is_lsm": False}
        with tifffile.TiffFile(file, name="pages", **plain) as tiff:
            yield tiff
    finally:
        log.removeFilter(silence)


def pages(file: IO[bytes]) -> tuple[list[int], int, str | None]:
    """The pages that are images, how many are their previews or masks, and what hides others."""
    with _open(file) as tiff:
        count, first, fault = len(tiff.pages), tiff.pages.first, None
        require(not first.is_dng, "it is a camera raw file; export it as JPEG or TIFF")
        file.seek(tiff.pages.next_page_offset)
        if file.read(tiff.tiff.offsetsize) != struct.pack(tiff.tiff.offsetformat, 0):
            fault = "the file breaks off here; copy it again"
        elif (tiff.imagej_metadata or {}).get("images", 1) > count:
            fault = "ImageJ stored these without pages; save the stack as BigTIFF"
        whole = [i for i, page in enumerate(tiff.pages) if not (page.is_reduced or page.is_mask)]
    return whole or [0], count - len(whole or [0]), fault


def _is_deep(page: Any) -> bool:
    return page.bitspersample not in (1, 2, 4, 8) or page.sampleformat != 1


def _values(page: Any) -> np.ndarray:
    """[h, w, channels], with an alpha channel only if the file says that it is one."""
    planes, depth, height, width, samples = page.shaped
    pixels.check_size(width, height)
    pixels.check_size(page.tilewidth, page.tilelength)
    colours = {0: 1, 1: 1, 2: 3, 3: 1, 5: 4}.get(page.photometric)
    require(colours and depth == 1, "its colour space is not supported; save it as RGB or grey")
    count, alpha = planes * samples, page.extrasamples[:1] in ((1,), (2,))
    require(
        count <= 4 and (colours > 1 or count - alpha in (1, 3)),  # type: ignore[operator]
        f"it has {count} bands; save the 1 or 3 that you want, or each as a page",
    )
    values = np.moveaxis(page.asarray(squeeze=False, maxworkers=1)[:, 0], 0, -1)
    values = values.reshape(height, width, count)
    if page.photometric == PHOTOMETRIC.PALETTE:
        values = page.colormap.T[values[..., 0]]
    elif page.photometric == PHOTOMETRIC.SEPARATED:  # inks are shares of the type's whole range
        light = 1 - values / (2**page.bitspersample - 1 if values.dtype.kind == "u" else 1)
        values = light[..., :3] * light[..., 3:]
    elif colours == 3 and not alpha:
        values = values[..., :3]
    return pixels.channels_last(values)


def _by_tifffile(page: Any, levels: pixels.Levels | None) -> np.ndarray:
    values = pixels.to_bytes(_values(page), levels)
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        values = np.dstack([255 - values[..., :1], values[..., 1:]])
    image, turn = pixels.to_image(values), pixels.UPRIGHT.get(page.tags.valueof("Orientation"))
    return np.atleast_3d(np.asarray(image if turn is None else image.transpose(turn)))


def _levels(like: Sequence[Any]) -> pixels.Levels | None:
    """One scale for the pages of one type."""

    def sample() -> Iterator[np.ndarray]:
        for place in pixels.spread(len(like), 16):
            with contextlib.suppress(Exception):  # named when its turn comes
                yield _values(like[place])

    return pixels.levels_of(sample()) if len(like) > 1 else None


def read(places: Sequence[int], file: IO[bytes], numbers: Sequence[int]) -> Iterator[Any]:
    """(number, upright 8-bit pixels or the error), for the pages `places[number]`."""
    with _open(file) as tiff:
        every, image = [tiff.pages[place] for place in places], None
        levels: dict[Any, pixels.Levels | None] = {}

        def by_pillow(place: int) -> Image.Image:
            nonlocal image
            image = image or Image.open(file, formats=["TIFF"])
            image.seek(place)
            pixels.check_size(*image.size)
            image.load()  # which also turns it upright
            return image.copy()

        def one(page: Any) -> Image.Image | np.ndarray:
            is_stack = page.photometric <= 1 and page.samplesperpixel * len(places) > 1
            if not (_is_deep(page) or (is_stack and page.bitspersample == 8)):
                with contextlib.suppress(Exception):
                    return by_pillow(page.index)
            if (kind := (page.dtype, page.photometric)) not in levels:
                levels[kind] = _levels([p for p in every if (p.dtype, p.photometric) == kind])
            return _by_tifffile(page, levels[kind])

        for number in numbers:
            try:
                yield number, one(every[number])
            except Exception as error:  # decoders raise many kinds
                yield number, InputError(reason(error))
