"""CIFAR-10 with a linear readout. docs/results.md has the scores and times.

    python experiments/cifar10.py SOURCE --test SOURCE --out RUN [--seed N] [--recipe NAME]

A source has a folder for each class, or is tfds:cifar10@train or tfds:cifar10@test. The filters
are learned without labels. Writes RUN/classifiers/cifar10.json.
"""

import dataclasses
from typing import Any, Literal

import tyro
from tyro.conf import Positional

import jfeat
from jfeat.data import list_images
from jfeat.program import program
from jfeat.report import classifiers

WIDE = jfeat.LayerConfig(
    size=6,
    stride=1,
    crops=2048,
    norm_eps=50.0,
    whiten_eps=0.3,
    cells=3072,
    init="rows",
    activation="relu",
    threshold=0.5,
    groups=None,
)
TRIANGLE = dataclasses.replace(
    WIDE, norm_eps=10.0, whiten_eps=0.1, cells=1600, damping=0.0, activation="triangle"
)
COMPLEX = dataclasses.replace(WIDE, stride=2, cells=1024, activation="abs", groups=64)
SECOND = dataclasses.replace(
    WIDE, size=5, power=0.5, norm_eps=0.01, whiten_eps=1.0, components=256, crops=8192
)
POOLING: dict[str, Any] = {"mirror": True}

# Each recipe's layers, and the options of its classifier.
RECIPES = {
    "relu": ((WIDE,), POOLING),
    "random": ((dataclasses.replace(WIDE, init="gaussian", iterations=0),), POOLING),
    "triangle": ((TRIANGLE,), {"grid": 2, "blur": 0.0}),  # Coates, Lee and Ng (2011)
    "complex": ((dataclasses.replace(COMPLEX, groups="all"),), POOLING | {"layers": ["complex1"]}),
    "deep": ((COMPLEX, SECOND), POOLING),
}


def main(
    source: Positional[str],
    test: str,
    out: str,
    seed: int = 0,
    recipe: Literal["relu", "random", "triangle", "complex", "deep"] = "relu",
    shrink: int = 1,
    mesh: str | None = None,
) -> None:
    """`shrink` divides the numbers of filters."""
    layers, options = RECIPES[recipe]
    layers = tuple(dataclasses.replace(own, cells=own.cells // max(shrink, 1)) for own in layers)
    config = jfeat.Config(seed=seed, colour=True, thumbnail=(32, 32), layers=layers)
    images: dict[str, Any] = {"train": list_images(source), "test": list_images(test)}
    jfeat.train(images["train"], config, out=out, mesh=mesh)
    result = classifiers.classify(
        out, name="cifar10", seed=seed, mesh=mesh, progress=True, **images, **options
    )
    print(classifiers.summary(result))


if __name__ == "__main__":
    with program():
        tyro.cli(main, description=__doc__)
