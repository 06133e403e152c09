"""Filters and patches as pictures."""

import io
from collections.abc import Sequence
from typing import Any

import einops
import numpy as np
from PIL import Image, PngImagePlugin

from jfeat import outputs, storage
from jfeat.arrays import ceil_div
from jfeat.inference.cells import members_of
from jfeat.network import Network, filters_of
from jfeat.parallel import hosts


def stretched(tiles: np.ndarray) -> np.ndarray:
    """Each tile about its own mean, with its largest departure reaching black or white."""
    tiles = tiles - tiles.mean(axis=(1, 2, 3), keepdims=True)
    return 127.5 + 127.5 * tiles / np.abs(tiles).max(axis=(1, 2, 3), keepdims=True).clip(1e-9)


def mosaic(rows: Sequence[np.ndarray], zoom: int = 1) -> Image.Image:
    """Rows of tiles [count, h, w, channels] in 0-255, which may differ in length, on white."""
    width = max(map(len, rows))
    tiles = np.stack(
        [
            np.pad(row, ((0, width - len(row)), (0, 0), (0, 0), (0, 0)), constant_values=255)
            for row in rows
        ]
    )
    tiles = einops.repeat(tiles, "r n h w c -> r n (h y) (w x) c", y=zoom, x=zoom)
    tiles = np.pad(tiles, ((0, 0), (0, 0), (1, 1), (1, 1), (0, 0)), constant_values=255)
    pixels = np.rint(einops.rearrange(tiles, "r n h w c -> (r h) (n w) c")).astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def grid(tiles: np.ndarray, columns: int, zoom: int = 1) -> Image.Image:
    return mosaic(
        [tiles[i * columns : (i + 1) * columns] for i in range(ceil_div(len(tiles), columns))], zoom
    )


def _first_layer(network: Network, cells: np.ndarray) -> np.ndarray:
    """Filters as patches of whitened pixels."""
    layer = network.layers[0]
    matrix = np.asarray(layer.whitener.matrix)
    left, _, right = np.linalg.svd(matrix, full_matrices=False)
    matrix = left @ right  # the rotation alone
    size = layer.field.size
    return (np.asarray(filters_of(layer, cells)) @ matrix.T).reshape(
        len(cells), size, size, network.channels
    )


def filters(network: Network, count: int = 288) -> Image.Image:
    """Figure 3a: some first-layer filters."""
    tiles = _first_layer(network, np.arange(min(count, len(network.layers[0].filters))))
    return grid(stretched(tiles), 24, max(32 // tiles.shape[1], 1))


def groups(network: Network, count: int = 12, most: int = 24) -> Image.Image:
    """Figure 3b: a first-layer group in each row, from the largest to the smallest."""
    members = members_of(network, "complex1")
    order = np.argsort(-(members >= 0).sum(axis=1), kind="stable")
    chosen = members[order[np.unique(np.linspace(0, len(order) - 1, count).astype(int))], :most]
    rows = [stretched(_first_layer(network, row[row >= 0])) for row in chosen]
    return mosaic(rows, max(32 // rows[0].shape[1], 1))


def png(picture: Any) -> bytes:
    """A Pillow image or a Matplotlib figure as a PNG file's bytes."""
    data = io.BytesIO()
    if isinstance(picture, Image.Image):
        notes = PngImagePlugin.PngInfo()
        notes.add_text("Software", outputs.SOFTWARE)
        picture.save(data, "png", pnginfo=notes)
    else:
        picture.savefig(data, format="png", metadata={"Software": outputs.SOFTWARE})
    return data.getvalue()


def save(picture: Any, path: storage.PathLike) -> None:
    hosts.on_first(lambda: outputs.write(path, png(picture)))
