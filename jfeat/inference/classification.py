"""A readout on a network's features, and one on pixels as its control, over labelled sources."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jfeat import cache, descriptors, readout
from jfeat.data.images import Geometry
from jfeat.data.npy import write_header
from jfeat.data.sources import Manifest
from jfeat.errors import require
from jfeat.inference.encoding import decode_all, in_batches
from jfeat.inference.streamed_readout import fit_readout
from jfeat.monitor import Monitor
from jfeat.network import Network
from jfeat.parallel import mesh as meshes
from jfeat.parallel.mesh import BY_BOTH, WHOLE
from jfeat.runs.classifier_file import KINDS, Classifier, Recipe

USUAL_STEPS = 150  # of a readout, for its progress bar


@functools.cache
def _describer(mesh: Mesh, recipe: Recipe) -> Callable[..., Array]:
    def describe(network: Network, images: Array) -> Array:
        return descriptors.describe(network, images, **recipe._asdict()).astype(np.float16)

    return meshes.spread(mesh, describe, (WHOLE, BY_BOTH), BY_BOTH)


def width_of(network: Network, recipe: Recipe) -> int:
    crop = np.zeros((1, network.crop, network.crop, network.channels), np.uint8)
    describe = functools.partial(descriptors.describe, **recipe._asdict())
    return jax.eval_shape(describe, network, crop).shape[1]


class _Squares:
    """The central square of each usable image, at the size of the network's input."""

    def __init__(self, network: Network, manifest: Manifest, mesh: Mesh, monitor: Monitor) -> None:
        self.network, self.mesh, self.monitor, side = network, mesh, monitor, network.crop
        store, self.numbers = decode_all(
            manifest, Geometry(side, side, side, network.channels), monitor
        )
        self.pixels = store.pixels

    def width(self, kind: str, recipe: Recipe) -> int:
        return self.pixels[0].size if kind == "pixels" else width_of(self.network, recipe)

    def rows(self, kind: str, recipe: Recipe) -> Iterator[np.ndarray]:
        if kind == "pixels":
            for some in np.array_split(self.numbers, len(self.numbers) // 4096 + 1):
                yield self.pixels[some].reshape(len(some), -1)
            return
        run = functools.partial(
            _describer(self.mesh, recipe), meshes.replicate(self.mesh, self.network)
        )
        with self.monitor.stage("encoding", len(self.numbers)) as tick:
            for batch in in_batches(
                self.mesh, run, self.pixels, self.numbers, self.width(kind, recipe)
            ):
                tick(len(batch))
                yield batch


def _require_classes(names: list[str | None]) -> list[str]:
    require(None not in names, "some training images have no label; give a labelled split")
    classes = sorted({name for name in names if name is not None})
    require(
        len(classes) > 1,
        f"all training images are of the class {classes[0]!r}; put each class in its own folder",
    )
    return classes


def train(
    network: Network, manifest: Manifest, recipe: Recipe, mesh: Mesh, monitor: Monitor, seed: int
) -> Classifier:
    """Features go through a file in the cache, so they may exceed memory."""
    _require_classes(names := manifest.classes())
    squares = _Squares(network, manifest, mesh, monitor)
    classes = _require_classes(names := [names[number] for number in squares.numbers])
    numbers = {name: number for number, name in enumerate(classes)}
    labels, readouts = np.array([numbers[name or ""] for name in names]), {}
    training: dict[str, Any] = {"images": len(labels), "counts": np.bincount(labels).tolist()}
    for kind in KINDS:
        shape = len(labels), squares.width(kind, recipe)
        with cache.scratch() as folder:
            cache.require_room(2 * shape[0] * shape[1], f"the {kind}")
            with open(folder / "rows.npy", "wb") as file:
                write_header(file, np.float16, shape)
                for batch in squares.rows(kind, recipe):
                    file.write(batch.astype(np.float16, copy=False).data)
            with monitor.stage(f"readout on {kind}", USUAL_STEPS) as tick:
                given = jax.random.key(seed), folder / "rows.npy", labels
                readouts[kind], info = fit_readout(
                    *given, classes=len(classes), mesh=mesh, tick=tick
                )
        training[kind] = {"width": shape[1]} | {k: v.item() for k, v in info._asdict().items()}
    return Classifier(classes, recipe, readouts, training)


def test(
    network: Network, classifier: Classifier, manifest: Manifest, mesh: Mesh, monitor: Monitor
) -> dict[str, Any]:
    """Predictions for all images, and scores on those that are of one of the classes."""
    squares, classes = _Squares(network, manifest, mesh, monitor), classifier.classes
    numbers, names = {name: number for number, name in enumerate(classes)}, manifest.classes()
    truth = np.array([numbers.get(names[number] or "", -1) for number in squares.numbers])
    score, guesses = jax.jit(readout.scores), {}
    for kind, own in classifier.readouts.items():
        require(
            len(own.weights) == squares.width(kind, classifier.recipe),
            "the classifier's weights do not fit the network; give --train to make it again",
        )
        own = jax.device_put(own)
        batches = squares.rows(kind, classifier.recipe)
        guesses[kind] = np.concatenate([np.argmax(score(own, x), axis=1) for x in batches])
    known = truth >= 0
    result: dict[str, Any] = {"images": len(truth), "labelled": int(known.sum())}
    if known.any():
        confusion = np.zeros((len(classes), len(classes)), int)
        np.add.at(confusion, (truth[known], guesses["features"][known]), 1)
        result["accuracy"], result["pixel_accuracy"] = (
            float(np.mean(guesses[kind] == truth, where=known)) for kind in KINDS
        )
        result["confusion"] = confusion.tolist()
    pairs = zip(squares.numbers, guesses["features"], strict=True)
    return result | {"predictions": {manifest.names[i]: classes[guess] for i, guess in pairs}}
