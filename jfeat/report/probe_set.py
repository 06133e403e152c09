"""Labelled patches in two halves: one to choose cells on, one to report on."""

import functools
import os
import re
from typing import Any, NamedTuple

import jax
import numpy as np

from jfeat import patches
from jfeat.arrays import even_tile
from jfeat.data.images import Geometry
from jfeat.data.sources import list_images
from jfeat.errors import InputError, reason, require
from jfeat.inference.encoding import decode_all
from jfeat.monitor import Monitor
from jfeat.network import Network
from jfeat.parallel.files import open_together

FILL = 0.64  # of a positive image's short side that frames the object
COPIES, MOST_ZOOM, MOST_SHIFT = 2, 1.25, 0.13
NEGATIVE_CROPS = 14

_crop = jax.jit(patches.crop, static_argnames="size")


class ProbeSet(NamedTuple):
    images: np.ndarray  # [n, side, side] or [n, side, side, channels]
    labels: np.ndarray  # [n] bool
    split: np.ndarray  # [n]: 0 to choose on, 1 to report on
    groups: np.ndarray | None = None  # [n]: the same for patches of one subject or photograph

    def sources(self, half: int) -> np.ndarray:
        """A half's groups, numbered from 0. Without any, each patch stands alone."""
        groups = np.arange(len(self.split)) if self.groups is None else self.groups
        return np.unique(groups[self.split == half], return_inverse=True)[1]

    def half(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        return self.images[self.split == number], self.labels[self.split == number]


def checked(images: Any, labels: Any, split: Any, groups: Any = None) -> ProbeSet:
    images, labels, split = map(np.asarray, (images, labels, split))
    require(images.ndim >= 3 and images.dtype.kind in "biuf", "images must be numbers [n, h, w]")
    groups = np.arange(len(images)) if groups is None else np.asarray(groups)
    require(groups.shape == images.shape[:1], "groups must hold a number for each image")
    for name, values in (("labels", labels), ("split", split)):
        require(
            values.shape == images.shape[:1] and np.isin(values, (0, 1)).all(),
            f"{name} must hold a 0 or a 1 for each image",
        )
    for half in (0, 1):
        for label, kind in enumerate(("negatives", "positives")):
            require(
                (labels[split == half] == label).any(),
                f"half {half} has no {kind}; give more {kind}",
            )
    return ProbeSet(images, labels.astype(bool), split, groups)


def load(path: str | os.PathLike[str]) -> ProbeSet:
    """An `.npz` file with the arrays `images`, `labels`, `split` and perhaps `groups`."""
    try:
        with open_together(path) as opened, np.lib.npyio.NpzFile(opened) as file:
            arrays = [file["images"], file["labels"], file["split"], file.get("groups")]
    except Exception as error:  # from the zip, a compressor or NumPy
        raise InputError(
            f"cannot read {path} ({reason(error)}); give an .npz with images, labels and split"
        ) from None
    return checked(*arrays)


class Pictures:
    """A source's thumbnails, each in one half, from which patches are cut."""

    def __init__(self, source: Any, network: Network, monitor: Monitor) -> None:
        manifest, self.size = list_images(source), network.crop
        geometry = Geometry(4 * self.size, 6 * self.size, self.size, network.channels)
        self.store, self.numbers = decode_all(manifest, geometry, monitor)
        self.shapes = self.store.shapes[self.numbers].astype(np.float32)
        # Pictures of one subject tend to share a folder or a video: given enough, split by those.
        names = [re.sub(r"@[\d.]+s$", "/", manifest.names[i]) for i in self.numbers]
        folders, subjects = np.unique(
            [os.path.dirname(name) for name in names], return_inverse=True
        )
        subjects = subjects if len(folders) >= 10 else np.arange(len(names))
        _, first, copy_of = np.unique(
            self.store.facts["checksum"][self.numbers], return_index=True, return_inverse=True
        )
        self.subjects = np.unique(subjects[first], return_inverse=True)[1][copy_of]
        self.halves = self.subjects % 2

    def upright(self, which: np.ndarray) -> np.ndarray:
        """Some pictures on equal canvases."""
        tall, wide = self.shapes.max(axis=0).astype(int)
        canvas = np.zeros((len(which), tall, wide, self.store.pixels.shape[3]), np.uint8)
        for slot, number in zip(canvas, self.numbers[which], strict=True):
            picture = self.store.upright(number)
            slot[: picture.shape[0], : picture.shape[1]] = picture
        return canvas

    def framed(self, fill: float, zoom: Any = 1.0, shift: Any = (0.0, 0.0)) -> np.ndarray:
        """A box about each centre. The object grows by `zoom`, and moves by `shift` sides."""
        side = (self.shapes.min(axis=1) * fill / zoom)[:, None]
        return np.hstack([(self.shapes - side) / 2 - np.asarray(shift) * side, side])

    def anywhere(self, key: jax.Array) -> np.ndarray:
        boxes = jax.vmap(functools.partial(patches.random_box, size=self.size))
        return np.asarray(boxes(jax.random.split(key, len(self.shapes)), self.shapes))

    def cut(
        self, boxes: list[np.ndarray], which: np.ndarray | None = None, change: Any = None
    ) -> np.ndarray:
        """uint8 [boxes, pictures, side, side, channels]. Beyond a picture, its edge repeats."""
        which = np.arange(len(self.shapes)) if which is None else which
        size, parts = even_tile(len(which), 64), []
        for start in range(0, len(which), size):
            some = np.resize(which[start : start + size], size)
            canvas, shapes = self.upright(some), self.shapes[some]
            canvas = canvas if change is None else change(canvas, shapes)
            crops = [
                _crop(canvas, box[some].astype(np.float32), size=self.size, shapes=shapes)
                for box in boxes
            ]
            parts.append(np.rint(np.stack(crops)).astype(np.uint8))
        return np.concatenate(parts, axis=1)[:, : len(which)]


def build(
    positives: Any, negatives: Any, network: Network, *, fill: float = FILL, progress: bool = False
) -> ProbeSet:
    """From two sources: each positive framed and in scaled and shifted copies, and random crops."""
    require(0 < fill <= 1, f"fill is {fill}; choose above 0 and up to 1")
    listed = [list_images(source, together=True) for source in (positives, negatives)]
    positives, negatives = (Pictures(source, network, Monitor(progress)) for source in listed)
    rng, boxes = np.random.default_rng(0), [positives.framed(fill)]
    for _ in range(COPIES):
        draws = rng.uniform(-1, 1, (len(positives.shapes), 3))
        boxes.append(positives.framed(fill, MOST_ZOOM ** draws[:, 0], MOST_SHIFT * draws[:, 1:]))
    clutter = [
        negatives.anywhere(key) for key in jax.random.split(jax.random.key(0), NEGATIVE_CROPS)
    ]
    images = [np.concatenate(positives.cut(boxes)), np.concatenate(negatives.cut(clutter))]
    labels = np.repeat([1, 0], [len(part) for part in images])
    split = np.concatenate(
        [np.tile(positives.halves, len(boxes)), np.tile(negatives.halves, len(clutter))]
    )
    groups = np.concatenate(
        [np.tile(positives.subjects, len(boxes)), np.tile(~negatives.subjects, len(clutter))]
    )
    return checked(np.concatenate(images), labels, split, groups)
