"""A classifier as a safetensors file. docs/model-format.md describes the format."""

from typing import Any, NamedTuple

import numpy as np

from jfeat import outputs, storage
from jfeat.errors import reading, require
from jfeat.network import Network
from jfeat.readout import Readout
from jfeat.runs import model_file

VERSION = 1
KINDS = ("features", "pixels")


class Recipe(NamedTuple):
    """The options of `descriptors.describe`."""

    layers: tuple[str, ...]
    grid: int = 3
    blur: float = 0.5
    mirror: bool = False


class Classifier(NamedTuple):
    classes: list[str]
    recipe: Recipe
    readouts: dict[str, Readout]  # on each of `KINDS`
    training: dict[str, Any]  # figures about it, as JSON


def path_of(run: storage.PathLike, name: str, suffix: str = ".safetensors") -> Any:
    return storage.locate(run) / "classifiers" / f"{outputs.checked_name(name)}{suffix}"


def pack(classifier: Classifier, network: Network) -> bytes:
    arrays = {
        f"{kind}.{name}": np.asarray(array)
        for kind, readout in classifier.readouts.items()
        for name, array in readout._asdict().items()
    }
    about = {
        "version": VERSION,
        "model": model_file.checksum(network),
        "classes": classifier.classes,
        "recipe": classifier.recipe._asdict(),
        "training": classifier.training,
    }
    return model_file.pack(arrays, about)


def read(path: Any) -> bytes:
    require(path.exists(), f"there is no classifier {path}; give --train to make one")
    return path.read_bytes()


def unpack(data: bytes, path: Any, network: Network) -> Classifier:
    with reading(path, "give --train to make it again"):
        arrays, about = model_file.unpack(data)
        require(about["version"] <= VERSION, "a later jfeat wrote it; upgrade jfeat")
        if about["model"] != model_file.checksum(network):
            raise ValueError("it is of another model")
        recipe = Recipe(**about["recipe"] | {"layers": tuple(about["recipe"]["layers"])})
        classes, readouts = list(map(str, about["classes"])), {}
        for kind in KINDS:
            weights, bias = (arrays[f"{kind}.{name}"] for name in Readout._fields)
            if weights.shape[1:] != bias.shape or bias.shape != (len(classes),):
                raise ValueError("its weights do not fit its classes")
            readouts[kind] = Readout(weights, bias)
        return Classifier(classes, recipe, readouts, about["training"])
