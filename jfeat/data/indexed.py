"""Images in arrays, and in any object with a length and items."""

import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from jfeat.data import kinds, pixels
from jfeat.data.account import Account
from jfeat.data.source import Item, Source, attempt, in_jobs
from jfeat.errors import InputError, require

KEYS = ("image", "img", "bytes")  # under which an item's image is looked for first


def _could_be_image(value: Any) -> bool:
    if isinstance(value, bytes):
        return kinds.sniff(value[: kinds.HEAD]) is not None
    if isinstance(value, str | os.PathLike):
        return kinds.suffix(os.fspath(value)) in kinds.IMAGES
    if isinstance(value, Mapping):
        return any(map(_could_be_image, value.values()))
    return isinstance(value, Image.Image) or len(getattr(value, "shape", ())) >= 2


def image_of(item: Any) -> Any:
    """The image in an item: a path, bytes, a Pillow image or an array. Labels go no further."""
    if isinstance(item, Mapping):
        keys = [key for key in KEYS if item.get(key) is not None][:1]
        keys = keys or [key for key, value in item.items() if _could_be_image(value)]
        require(len(keys) == 1, f"an item has the keys {list(item)}; put its image under 'image'")
        return image_of(item[keys[0]])
    if isinstance(item, tuple | list) and any(map(_could_be_image, item[:8])):
        return image_of(next(filter(_could_be_image, item)))
    if isinstance(item, tuple) and item:
        return image_of(item[0])
    if isinstance(item, str | os.PathLike):
        return os.fspath(item)
    if isinstance(item, Image.Image) and item.mode[0] not in "IF":
        return item
    return bytes(item) if isinstance(item, bytes | bytearray | memoryview) else np.asarray(item)


def are_images(shapes: Sequence[tuple[int, ...]], in_company: bool, account: Account) -> bool:
    """Whether these arrays are one image each, and not stacks of grey ones.

    [3, h, w] could be either. It is an image if it comes with others, and none of them is a stack.
    """
    doubtful = [
        shape for shape in shapes if len(shape) == 3 and shape[0] in (3, 4) and shape[2] > 4
    ]
    images = in_company and all(map(pixels.is_image, shapes))
    if doubtful and (images or not in_company):
        n = doubtful[0][0]
        taken, other = ("one colour image", f"[{n}, h, w, 1] for grey ones")
        if not images:
            taken, other = f"{n} grey images", f"[1, {n}, h, w] for one in colour"
        note = f"an array [{n}, h, w] is taken as {taken}; give {other}"
        account.notes += [note] * (note not in account.notes)
    return images


def read(items: Any, numbers: Sequence[int]) -> Iterator[Item]:
    """Arrays of one type share one scale: a dark image alone could pass for one in 0-1."""

    def raw(number: int) -> Any:
        image = image_of(items[number])
        return pixels.channels_last(image) if isinstance(image, np.ndarray) else image

    @functools.cache
    def levels(dtype: np.dtype[Any]) -> pixels.Levels | None:
        sample = (image for _, image in attempt(raw, pixels.spread(len(items))))
        return pixels.levels_of(a for a in sample if isinstance(a, np.ndarray) and a.dtype == dtype)

    def scaled(number: int) -> Any:
        if not isinstance(image := raw(number), np.ndarray):
            return image
        return pixels.to_bytes(image, levels(image.dtype))

    return attempt(scaled, numbers)


def indexable(items: Any, name: str, stamp: str | None = None) -> Source:
    """`items[0]` to `items[len(items) - 1]`."""
    if hasattr(items, "__array__") and hasattr(items, "shape") and items.dtype != object:
        try:
            pixels.check_stack(tuple(items.shape))
        except InputError as error:
            raise InputError(f"cannot use {name}: {error}") from None
    names = [f"{name}[{i}]" for i in range(len(items))]
    return Source(names, stamp, lambda numbers: in_jobs(read(items, numbers)))
