"""What each part of the method is worth. docs/results.md has the table.

python experiments/ablations.py SOURCE... --out DIR --patches FILE.npz [--seed N] [--seeds 3]
"""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
import tyro

import jfeat
from jfeat.cli import Settings, Sources
from jfeat.network import Network, make_layer
from jfeat.program import program
from jfeat.report.invariance import random_groups

from study import Study, add_layer


def variants(sources: list[str], config: jfeat.Config) -> dict[str, Callable[[], Network]]:
    crops = functools.cache(lambda: jfeat.Crops(sources, config))
    first = functools.cache(lambda: add_layer(crops(), config))

    def stack(config: jfeat.Config, below: Network | None = None) -> Network:
        return add_layer(crops(), config, below or add_layer(crops(), config))

    def regrouped(width: int | None) -> Network:
        (layer,) = first().layers
        groups = random_groups(layer, config.seed)
        groups = dataclasses.replace(groups, members=groups.members[:, :width])
        layer = make_layer(
            layer.field, layer.whitener, layer.filters, groups, activation=layer.activation
        )
        return first().lowest(0).stack(layer)

    literal = config.with_layer(0, tau=0.3, delta=1.5).with_layer(1, tau=1.0, delta=1.5)
    return {
        "defaults": lambda: stack(config, first()),
        "no pooling in layer 1": lambda: stack(config, regrouped(1)),
        "random groups of the same sizes": lambda: stack(config, regrouped(None)),
        "random filters in layer 1": lambda: stack(config.with_layer(0, iterations=0)),
        "no whitening in layer 2": lambda: stack(config.with_layer(1, whiten="none"), first()),
        "the paper's literal tau and delta": lambda: stack(literal),
    }


def main(
    sources: Sources, out: str, patches: str, seeds: int = 3, config: Settings = jfeat.Config()
) -> None:
    study = Study(out, patches, (sorted(sources), dataclasses.replace(config, seed=0)))
    for seed in range(config.seed, config.seed + seeds):
        for name, make in variants(sources, dataclasses.replace(config, seed=seed)).items():
            study.measure(make, variant=name, seed=seed)
    print("| Variant | Best simple cell | Best complex cell |\n|---|---|---|")
    for name in variants(sources, config):
        scores = (study.scores(kind, variant=name) for kind in ("simple", "complex"))
        print(
            f"| {name} |",
            *(f"{np.median(s):.3f} ({s.min():.3f} to {s.max():.3f}) |" for s in scores),
        )


if __name__ == "__main__":
    with program():
        tyro.cli(main)
