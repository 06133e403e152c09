"""When do face cells emerge? Average precision against the share of people, cells and crops.

    python experiments/emergence.py SOURCE... --people SOURCE... --out DIR --patches FILE.npz

SOURCE... is the rest of the corpus; the --people sources join it one by one. Writes
DIR/results.jsonl and DIR/emergence.png, which docs/results.md shows.
"""

import dataclasses
import functools

import numpy as np
import tyro

import jfeat
from jfeat.cli import Settings, Sources
from jfeat.program import program
from jfeat.report import pictures, plots

from study import Study, add_layer


def main(
    sources: Sources,
    people: list[str],
    out: str,
    patches: str,
    cells: tuple[int, ...] = (64, 256, 4096),
    crops: tuple[int, ...] = (12_288, 49_152, 196_608),
    seeds: int = 3,
    config: Settings = jfeat.Config(),
) -> None:
    study, top = (
        Study(out, patches, (sorted(sources), people, dataclasses.replace(config, seed=0))),
        config.layers[-1],
    )
    counts = np.cumsum([len(jfeat.data.list_images(part)) for part in (sources, *people)])
    shares = (1 - counts[0] / counts).round(4).tolist()
    usual = {"share": shares[-1], "cells": top.cells, "crops": top.crops}
    axes = {
        "share": shares,
        "cells": sorted({*cells, top.cells}),
        "crops": sorted({*crops, top.crops}),
    }

    @functools.lru_cache(maxsize=1)
    def lower(seed: int, share: float) -> tuple[jfeat.Crops, jfeat.Network]:
        seeded = dataclasses.replace(config, seed=seed)
        found = jfeat.Crops([*sources, *people[: shares.index(share)]], seeded)
        return found, add_layer(found, seeded)

    def make(seed: int, share: float, cells: int, crops: int) -> jfeat.Network:
        groups = min(top.groups, cells // 4) if isinstance(top.groups, int) else top.groups
        changed = config.with_layer(1, cells=cells, crops=crops, groups=groups)
        found, below = lower(seed, share)
        return add_layer(found, dataclasses.replace(changed, seed=seed), below)

    for seed in range(config.seed, config.seed + seeds):
        for point in (usual | {axis: value} for axis, values in axes.items() for value in values):
            study.measure(functools.partial(make, seed, **point), seed=seed, **point)

    figure, (panels,) = plots.panels(1, 3)
    labels = ("share of images with people", "second-layer cells", "second-layer crops")
    for panel, label, (axis, values) in zip(panels, labels, axes.items(), strict=True):
        for kind in ("simple", "complex"):
            low, mid, high = np.transpose(
                [np.quantile(study.scores(kind, **usual | {axis: v}), [0, 0.5, 1]) for v in values]
            )
            panel.errorbar(
                values,
                mid,
                (mid - low, high - mid),
                marker="o",
                capsize=3,
                label=f"best {kind} cell",
            )
        panel.set(xlabel=label, xscale="linear" if axis == "share" else "log", ylim=(0.4, 1))
        panel.set_xticks(values, [f"{v:.0%}" if axis == "share" else f"{v:,}" for v in values])
        panel.minorticks_off()
    panels[0].set(ylabel="average precision")
    panels[0].legend(frameon=False)
    pictures.save(figure, f"{out}/emergence.png")


if __name__ == "__main__":
    with program():
        tyro.cli(main)
