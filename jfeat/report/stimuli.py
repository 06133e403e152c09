"""The unlabelled crops that drive cells hardest."""

from typing import NamedTuple

import numpy as np

from jfeat.data.crops import Crops
from jfeat.inference.cells import members_of
from jfeat.inference.encoding import seen_by
from jfeat.network import Network, locate
from jfeat.report.probe import responses_of

KEPT = 100


class Stimuli(NamedTuple):
    crops: np.ndarray  # [kept, side, side, channels] uint8, strongest first
    images: np.ndarray  # [kept]: the manifest's number for the image of each

    @property
    def mean(self) -> np.ndarray:
        return self.crops.mean(axis=0)


def top_stimuli(
    network: Network, crops: Crops, cells: dict[str, list[int]], total: int
) -> dict[tuple[str, int], Stimuli]:
    """The best of the first `total` crops for some simple and complex cells of one layer."""
    name = next(iter(cells))
    layer = network.layers[locate(network, name)[0]]
    members = [members_of(network, name)[some] for name, some in cells.items()]
    keys = [(name, cell) for name, some in cells.items() for cell in some]
    side, size = network.crop, min(4096, crops.length(total))
    scores, rows = np.zeros((0, len(keys)), np.float32), np.zeros((0, len(keys)), np.intp)
    held, origins = np.zeros((0, side, side, network.channels), np.uint8), np.zeros(0, np.intp)
    with crops.monitor.stage("top stimuli", total) as tick:
        for batch, images in crops.stream(total, size):
            if not len(batch):
                continue
            padded = np.resize(batch, (size * crops.mesh.shape["data"], *batch.shape[1:]))
            seen = seen_by(network, name, padded, crops.mesh)
            found = np.hstack([responses_of(layer, seen, some) for some in members])[: len(batch)]
            scores = np.vstack([scores, found])
            rows = np.vstack(
                [rows, np.broadcast_to(len(held) + np.arange(len(batch))[:, None], found.shape)]
            )
            best = np.argpartition(-scores.T, min(KEPT, len(scores)) - 1)[:, :KEPT].T
            scores, rows = np.take_along_axis(scores, best, 0), np.take_along_axis(rows, best, 0)
            wanted, rows = np.unique(
                rows, return_inverse=True
            )  # forget the crops that no cell wants
            held, origins = (
                np.concatenate([held, batch])[wanted],
                np.concatenate([origins, images])[wanted],
            )
            tick(len(batch))
    rows = np.take_along_axis(rows, np.argsort(-scores, axis=0), axis=0)
    return {key: Stimuli(held[own], origins[own]) for key, own in zip(keys, rows.T, strict=True)}
