"""`jfeat classify`: a run's classifiers, and how well they do."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jfeat import descriptors, outputs, storage
from jfeat.data.account import counted
from jfeat.data.sources import list_images
from jfeat.errors import reading, require
from jfeat.inference import classification
from jfeat.monitor import Monitor
from jfeat.parallel import hosts
from jfeat.parallel import mesh as meshes
from jfeat.runs import classifier_file, model_file
from jfeat.runs.classifier_file import Recipe

PRINTED = 20  # classes, beyond which the confusion matrix is only in the file


def classify(
    run: storage.PathLike,
    *,
    train: Any = None,
    test: Any = None,
    name: str = "classifier",
    layers: Sequence[str] = (),
    seed: int = 0,
    out: storage.PathLike | None = None,
    mesh: meshes.MeshLike = None,
    progress: bool = False,
    **pooling: Any,
) -> dict[str, Any]:
    """Train a classifier on `train`, or take the saved one, and apply it to `test`.

    `layers` and `pooling` are the options of `descriptors.describe`. The result is also written
    to `out`; by default, to RUN/classifiers/NAME.json.
    """
    require(train is not None or test is not None, "give images to --train on, to --test, or both")
    require(
        train is not None or not (layers or pooling),
        "a saved classifier keeps its layers and pooling; leave them out, or give --train",
    )
    network, weights = model_file.load(run), classifier_file.path_of(run, name)
    recipe = Recipe(tuple(layers or descriptors.usual_layers(network)), **pooling)
    classification.width_of(network, recipe)  # a wrong one fails before any image is read
    require(0 <= seed < 2**32, f"seed is {seed}; choose 0 to {2**32 - 1}")
    out = out or classifier_file.path_of(run, name, ".json")
    require(str(out).endswith(".json"), f"{out} must be a file whose name ends in .json")
    train, test = (
        None if source is None else list_images(source, together=True) for source in (train, test)
    )
    mesh, monitor = meshes.make_mesh(mesh), Monitor(progress and hosts.is_first())
    with hosts.entered_on_first(outputs.claimed([weights, out] if train else [out], [])):
        if train:
            classifier = classification.train(network, train, recipe, mesh, monitor, seed)
            hosts.on_first(
                lambda: storage.write(weights, classifier_file.pack(classifier, network))
            )
        else:
            data = hosts.on_first(lambda: classifier_file.read(weights))
            classifier = classifier_file.unpack(data, weights, network)
        result = {"classes": classifier.classes, **classifier.recipe._asdict()}
        result["training"] = classifier.training
        if train:  # so that a test that fails leaves no older result beside the new weights
            hosts.on_first(lambda: storage.write(out, outputs.signed_json(result)))
        if test:
            result |= classification.test(network, classifier, test, mesh, monitor)
            hosts.on_first(lambda: storage.write(out, outputs.signed_json(result)))
    return result


def rows(result: dict[str, Any]) -> list[list[str]]:
    """A table of accuracies, with its heading."""
    training, tested = result["training"], "accuracy" in result
    table = [["Readout on", "Values", "Held-out accuracy", *["Test accuracy"] * tested]]
    names = {"features": ", ".join(result["layers"]), "pixels": "pixels (the control)"}
    for kind, score in zip(names, ("accuracy", "pixel_accuracy"), strict=True):
        own, test = training[kind], [f"{result[score]:.1%}"] if tested else []
        table.append([names[kind], f"{own['width']:,}", f"{own['held_out']:.1%}", *test])
    return table


def scope(result: dict[str, Any]) -> str:
    images = counted(result["training"]["images"], "image")
    said = f"{len(result['classes']):,} classes, from {images}."
    if "images" in result:
        said += f" Tested on {result['images']:,}, with {result['labelled']:,} of a known class."
    return said


def _aligned(table: list[list[str]]) -> list[str]:
    first, *widths = np.char.str_len(table).max(axis=0)
    return [
        "  ".join(["", name.ljust(first), *map(str.rjust, own, widths)]) for name, *own in table
    ]


def summary(result: dict[str, Any]) -> str:
    lines, classes = [scope(result), *_aligned(rows(result))], result["classes"]
    if "confusion" in result and len(classes) <= PRINTED:
        lines.append("What the images of each class were taken for, in the same order:")
        pairs = zip(classes, result["confusion"], strict=True)
        lines += _aligned([[name, *map(str, counts)] for name, counts in pairs])
    return "\n".join(lines)


def saved(run: storage.PathLike) -> dict[str, dict[str, Any]]:
    """A run's results, by name and without their predictions."""
    found = {}
    for path in sorted((storage.locate(run) / "classifiers").glob("[!.]*.json")):
        with reading(path, "move it away, or classify again"):
            found[path.stem] = result = storage.read_json(path)
            summary(result), result.pop("predictions", None)
    return found
