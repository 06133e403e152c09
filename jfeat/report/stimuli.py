"""What cells make of unlabelled crops: which drive them hardest, and how selective they are."""

import re
from typing import NamedTuple

import numpy as np

from jfeat.data.crops import Crops
from jfeat.inference.cells import members_of
from jfeat.inference.encoding import encoded, seen_by
from jfeat.network import Network, locate, side_of
from jfeat.report.probe import responses_of

KEPT = 100


class Stimuli(NamedTuple):
    crops: np.ndarray  # [kept, side, side, channels] uint8, strongest first
    images: np.ndarray  # [kept]: the manifest's number for the image of each

    @property
    def mean(self) -> np.ndarray:
        return self.crops.mean(axis=0)


def _originals(crops: Crops) -> np.ndarray:
    """A number for each image, which its copies share; among many files, so do a video's frames."""
    files = [re.sub(r"@[\d.]+s$", "", name) for name in crops.manifest.names]
    kinds, numbers = np.unique(files, return_inverse=True)
    _, first, copy_of = np.unique(crops.facts["checksum"], return_index=True, return_inverse=True)
    return (numbers if len(kinds) >= KEPT else np.arange(len(files)))[first][copy_of]


def top_stimuli(
    network: Network, crops: Crops, cells: dict[str, list[int]], total: int
) -> dict[tuple[str, int], Stimuli]:
    """The best of the first `total` crops for some cells of one layer, one from each image."""
    name, originals = next(iter(cells)), _originals(crops)
    index = locate(network, name)[0]
    members = [members_of(network, name)[some] for name, some in cells.items()]
    keys = [(name, cell) for name, some in cells.items() for cell in some]
    positions = side_of(network.lowest(index + 1)) ** 2
    size = min(max(2**16 // max(positions, 16), 1), crops.length(total))
    scores, rows = [np.zeros(0, np.float32)] * len(keys), [np.zeros(0, np.intp)] * len(keys)
    held = np.zeros((0, network.crop, network.crop, network.channels), np.uint8)
    origins = np.zeros(0, np.intp)
    with crops.monitor.stage("top stimuli", total) as tick:
        for batch, images in crops.stream(total, size):
            if not len(batch):
                continue
            padded = np.resize(batch, (size * crops.mesh.shape["data"], *batch.shape[1:]))
            seen = seen_by(network, name, padded, crops.mesh)
            found = np.hstack([responses_of(network.layers[index], seen, some) for some in members])
            origins = np.concatenate([origins, images])
            for i, own in enumerate(found[: len(batch)].T):
                new = np.flatnonzero(own > (scores[i][-1] if len(scores[i]) == KEPT else -np.inf))
                score, row = np.append(scores[i], own[new]), np.append(rows[i], len(held) + new)
                order = np.argsort(-score, kind="stable")
                order = order[
                    np.sort(np.unique(originals[origins[row[order]]], return_index=True)[1])
                ]
                scores[i], rows[i] = score[order[:KEPT]], row[order[:KEPT]]
            wanted = np.unique(np.concatenate(rows))  # forget the crops that no cell wants
            rows = [np.searchsorted(wanted, own) for own in rows]
            held, origins = np.concatenate([held, batch])[wanted], origins[wanted]
            tick(len(batch))
    return {key: Stimuli(held[own], origins[own]) for key, own in zip(keys, rows, strict=True)}


def selectivity(network: Network, crops: Crops, name: str, total: int) -> np.ndarray:
    """The skewness of each cell's response: high if a few crops drive it far above the rest."""
    cells = len(members_of(network, name))
    width = cells * side_of(network.lowest(locate(network, name)[0] + 1)) ** 2
    total = min(total, max(2**29 // width, 128), 2**14)
    images, sums = crops.first(total), np.zeros((3, cells))
    for batch in encoded(crops.mesh, network, name, images, np.arange(len(images))):
        a = batch.reshape(len(batch), -1, cells).max(axis=1).astype(float)
        sums += [a.sum(axis=0), (a * a).sum(axis=0), (a * a * a).sum(axis=0)]
    mean, squares, cubes = sums / len(images)
    variance = np.maximum(squares - mean**2, 1e-6 * squares + 1e-30)
    return (cubes - 3 * mean * squares + 2 * mean**3) / variance**1.5
