"""When do face cells emerge? Average precision against the share of people, cells and crops.

    python experiments/emergence.py SOURCE... --people SOURCE... --out DIR --patches FILE.npz

SOURCE... is the rest of the corpus; the --people sources join it one by one. Writes
the runs into DIR, and DIR/emergence.png, which docs/results.md shows.
"""

import dataclasses

import numpy as np
import tyro

import jfeat
from jfeat.cli import Settings, Sources
from jfeat.program import program
from jfeat.report import pictures, plots
from jfeat.studies import comparison, sweep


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
    top = config.layers[-1]
    counts = np.cumsum([len(jfeat.data.list_images(part)) for part in (sources, *people)])
    shares = (1 - counts[0] / counts).round(4).tolist()
    usual = {"share": shares[-1], "cells": top.cells, "crops": top.crops}
    axes = {
        "share": shares,
        "cells": sorted({*cells, top.cells}),
        "crops": sorted({*crops, top.crops}),
    }

    def point(seed: int, share: float, cells: int, crops: int) -> sweep.Point:
        groups = min(top.groups, cells // 4) if isinstance(top.groups, int) else top.groups
        changed = config.with_layer(1, cells=cells, crops=crops, groups=groups)
        name, own = f"{share=},{cells=},{crops=},{seed=}", people[: shares.index(share)]
        return sweep.Point(name, dataclasses.replace(changed, seed=seed), [*sources, *own])

    seeded = range(config.seed, config.seed + seeds)
    lines = {
        axis: [[point(seed, **usual | {axis: value}) for seed in seeded] for value in values]
        for axis, values in axes.items()
    }
    points = {own.name: own for line in lines.values() for runs in line for own in runs}
    paths = sweep.run(list(points.values()), out, patches=patches)
    scores = {path.name: comparison.probe_scores(path, patches) for path in paths}

    figure, (panels,) = plots.panels(1, 3)
    labels = ("share of images with people", "second-layer cells", "second-layer crops")
    for panel, label, (axis, values) in zip(panels, labels, axes.items(), strict=True):
        for place, kind in enumerate(("simple", "complex")):
            found = [[scores[own.name][place] for own in runs] for runs in lines[axis]]
            low, mid, high = np.quantile(found, [0, 0.5, 1], axis=1)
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
