"""Pictures at every scale, packed onto equal canvases so that one compiled program scans them."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from jfeat.arrays import ceil_div

SCALES = 4  # in an octave
CANVAS = 96  # windows along a side


class Grid(NamedTuple):
    """Where windows lie."""

    crop: int  # a window's side, in pixels
    step: int  # between windows

    def pixels(self, windows: int) -> int:
        return (windows - 1) * self.step + self.crop

    @property
    def margin(self) -> int:
        """The steps beyond a piece's last window that it still covers."""
        return ceil_div(self.crop, self.step) - 1


@dataclasses.dataclass
class Pyramid:
    """One picture on its way through a scan."""

    number: int
    octaves: list[Image.Image]  # the picture, and then halved again and again
    left: int = 0  # pieces that are still to be scanned
    found: list[Any] = dataclasses.field(default_factory=list)


class Piece(NamedTuple):
    """A block of windows at one scale."""

    pyramid: Pyramid
    zoom: float  # the picture's pixels in one of the piece's
    top: float  # of its first window, in the picture
    left: float
    rows: int
    columns: int

    def pixels(self, grid: Grid) -> np.ndarray:
        octave = max(math.floor(math.log2(self.zoom) + 1e-6), 0)
        image, size = (
            self.pyramid.octaves[octave],
            (grid.pixels(self.columns), grid.pixels(self.rows)),
        )
        box = np.array([self.left, self.top] * 2) + self.zoom * np.array([0, 0, *size])
        box = np.clip(box / 2**octave, 0, image.size * 2)
        return np.asarray(image.resize(size, Image.Resampling.BILINEAR, tuple(box)))


def pieces_of(
    number: int, pixels: np.ndarray, grid: Grid, smallest: float
) -> tuple[Pyramid, list[Piece]]:
    """Windows from `smallest` pixels a side up to the picture's short side, centred in it."""
    pyramid, pieces = Pyramid(number, [Image.fromarray(pixels)]), []
    short = min(pixels.shape[:2])
    while short / 2 ** len(pyramid.octaves) >= grid.crop - 1e-3:
        pyramid.octaves.append(pyramid.octaves[-1].reduce(2))
    for level in range(round(SCALES * math.log2(short / smallest)) + 1):
        zoom = min(smallest * 2 ** (level / SCALES), short) / grid.crop
        rows, columns = (
            int((side / zoom - grid.crop) / grid.step + 1e-6) + 1 for side in pixels.shape[:2]
        )
        top, left = (
            (side - zoom * grid.pixels(n)) / 2
            for side, n in zip(pixels.shape, (rows, columns), strict=False)
        )
        for i in range(0, rows, CANVAS):
            for j in range(0, columns, CANVAS):
                corner = top + i * grid.step * zoom, left + j * grid.step * zoom
                sides = min(rows - i, CANVAS), min(columns - j, CANVAS)
                pieces.append(Piece(pyramid, zoom, *corner, *sides))
    pyramid.left = len(pieces)
    return pyramid, pieces


Layout = list[tuple[Piece, int, int]]  # with the row and column of each piece's first window


def _fill(waiting: list[Piece], margin: int) -> tuple[Layout, list[Piece]]:
    """Drop each piece as low as it goes. Returns those that fit, and the others."""
    side, layout, others = CANVAS + margin, [], []
    heights = np.zeros(side, int)
    too_large: list[tuple[int, int]] = []
    for piece in waiting:
        rows, columns = piece.rows + margin, piece.columns + margin
        if not any(rows >= r and columns >= c for r, c in too_large):
            floors = heights[np.arange(side - columns + 1)[:, None] + np.arange(columns)].max(
                axis=1
            )
            column = int(floors.argmin())
            if (row := int(floors[column])) + rows <= side:
                heights[column : column + columns] = row + rows
                layout.append((piece, row, column))
                continue
            too_large.append((rows, columns))
        others.append(piece)
    return layout, others


def layouts(pieces: Iterable[Piece], grid: Grid) -> Iterator[Layout]:
    """The pieces on canvases, about in order: later ones fill the gaps."""

    def area(piece: Piece) -> int:
        return (piece.rows + grid.margin) * (piece.columns + grid.margin)

    waiting: list[Piece] = []
    held = 0
    for piece in pieces:
        waiting.append(piece)
        held += area(piece)
        while held >= 4 * CANVAS**2:
            layout, waiting = _fill(waiting, grid.margin)
            held -= sum(area(piece) for piece, _, _ in layout)
            yield layout
    while waiting:
        layout, waiting = _fill(waiting, grid.margin)
        yield layout


def paint(layout: Layout, grid: Grid, channels: int) -> np.ndarray:
    canvas = np.zeros((grid.pixels(CANVAS), grid.pixels(CANVAS), channels), np.uint8)
    for piece, row, column in layout:
        pixels = np.atleast_3d(piece.pixels(grid))
        canvas[row * grid.step :, column * grid.step :][: len(pixels), : pixels.shape[1]] = pixels
    return canvas
