"""What each part of the method is worth. docs/results.md has the table.

python experiments/ablations.py SOURCE... --out DIR --patches FILE.npz [--seed N] [--seeds 3]
"""

import dataclasses
from typing import Any

import tyro

import jfeat
from jfeat import storage
from jfeat.cli import Settings, Sources
from jfeat.network import make_layer
from jfeat.parallel import hosts
from jfeat.program import program
from jfeat.report.invariance import random_groups
from jfeat.studies import comparison, sweep

VARIANTS: dict[str, dict[str, Any]] = {
    "defaults": {},
    "no pooling in layer 1": {},
    "random groups of the same sizes": {},
    "random filters in layer 1": {"layers.0.iterations": 0},
    "no whitening in layer 2": {"layers.1.whiten": "none"},
    "the paper's literal tau and delta": {
        "layers": {"0": {"tau": 0.3, "delta": 1.5}, "1": {"tau": 1.0, "delta": 1.5}}
    },
}
# These two are no settings: the first layer gets random groups, of at most so many members.
REGROUPED = {"no pooling in layer 1": 1, "random groups of the same sizes": None}


def regroup(run: Any, seed: int, width: int | None, out: Any) -> None:
    """Write a run with just the first layer of another, regrouped."""
    network = jfeat.load(run)
    layer = network.layers[0]
    groups = random_groups(layer, seed)
    groups = dataclasses.replace(groups, members=groups.members[:, :width])
    layer = make_layer(
        layer.field, layer.whitener, layer.filters, groups, activation=layer.activation
    )
    hosts.on_first(lambda: storage.write(out / "config.json", (run / "config.json").read_bytes()))
    hosts.on_first(lambda: jfeat.save(network.lowest(0).stack(layer), out))


def main(
    sources: Sources, out: str, patches: str, seeds: int = 3, config: Settings = jfeat.Config()
) -> None:
    runs: dict[str, list[Any]] = {name: [] for name in VARIANTS}
    for seed in range(config.seed, config.seed + seeds):
        points = sweep.expand(config, sources, seeds=[seed], variants=VARIANTS)
        (whole,) = sweep.run(points[:1], out, patches=patches)
        for place, name in enumerate(VARIANTS):
            if name in REGROUPED:
                lower = storage.locate(out) / "lower" / points[place].name
                regroup(whole, seed, REGROUPED[name], lower)
                points[place] = points[place]._replace(reuse=str(lower))
        for name, path in zip(VARIANTS, sweep.run(points, out, patches=patches), strict=True):
            runs[name].append(comparison.probe_scores(path, patches))
    print("| Variant | Best simple cell | Best complex cell |\n|---|---|---|")
    for name, scores in runs.items():
        print(f"| {name} |", *(f"{comparison.spread(own)} |" for own in zip(*scores, strict=True)))


if __name__ == "__main__":
    with program():
        tyro.cli(main)
