"""Does pooling give invariance? Responses as objects move, grow and turn, in both layers.

    python experiments/invariance.py RUN --positives SOURCE --negatives SOURCE [--name PROBE]

The top layer's cells are the best of RUN/probes/PROBE.json, which also gains their curves for
the report. Only the reporting half of the pictures is used. Writes into RUN/invariance/.
"""

from typing import Any

import jax
import numpy as np
import tyro
from tyro.conf import Positional

import jfeat
from jfeat import outputs, storage
from jfeat.errors import require
from jfeat.inference.cells import members_of
from jfeat.inference.encoding import seen_by
from jfeat.monitor import Monitor
from jfeat.network import locate
from jfeat.program import program
from jfeat.report import invariance, pictures, plots, probe, probe_set


def main(
    run: Positional[str],
    positives: str,
    negatives: str,
    name: str = "faces",
    objects: int = 400,
    fill: float = probe_set.FILL,
) -> None:
    network, mesh, rng = jfeat.load(run), jfeat.make_mesh(), np.random.default_rng(0)
    require(
        probe.path_of(run, name).exists(),
        f"{run} has no probe {name!r}; run jfeat probe, or give its --name",
    )
    result = storage.read_json(probe.path_of(run, name))
    shown, others = (
        probe_set.Pictures(source, network, Monitor(True)) for source in (positives, negatives)
    )
    moved = invariance.moved(shown, rng.permutation(np.flatnonzero(shown.halves))[:objects], fill)
    boxes = [others.anywhere(key) for key in jax.random.split(jax.random.key(1), 4)]
    clutter = rng.permutation(np.concatenate(others.cut(boxes, np.flatnonzero(others.halves))))

    def measure(layers: list[str], cells: list[int]) -> dict[str, Any]:
        def respond(images: np.ndarray) -> np.ndarray:
            top, seen = (
                network.layers[locate(network, layers[0])[0]],
                seen_by(network, layers[0], images, mesh),
            )
            return np.hstack(
                [
                    probe.responses_of(top, seen, members_of(network, layer)[[cell]])
                    for layer, cell in zip(layers, cells, strict=True)
                ]
            )

        curves = invariance.curves(respond, moved, clutter[: 5 * objects])  # so chance is 1/6
        return {
            f"{layer} cell {cell}": own
            for layer, cell, own in zip(layers, cells, curves, strict=True)
        }

    def best_of(result: dict[str, Any]) -> dict[str, Any]:
        return measure(
            list(result["layers"]),
            [layer["best"][0]["cell"] for layer in result["layers"].values()],
        )

    result["invariance"] = best_of(result)
    probe.save(run, name, result)
    labelled = probe_set.build(positives, negatives, network, fill=fill)
    few = probe_set.ProbeSet(
        *(np.asarray(a)[:: max(len(labelled.labels) // 8000, 1)] for a in labelled)
    )
    lowest = best_of(probe.probe(network.lowest(1), few))
    tolerance = invariance.shift_tolerance(network, clutter)

    print("The range that keeps half of the peak response:")
    for change in invariance.STEPS:
        print(
            f"  {change:<27}"
            + "".join(
                f"{cell}: {own[change]['half_width']:<8.2f}"
                for cell, own in result["invariance"].items()
            )
        )
    print("The share of a first-layer response that is left after a shift of 0 to 3 pixels:")
    for kind, left in tolerance.items():
        print(f"  {kind:<27}{np.round(left, 2)}")
    folder = f"{run}/invariance"
    results = {"top": result["invariance"], "first": lowest, "tolerance": tolerance}
    outputs.write(f"{folder}/results.json", outputs.signed_json(results))
    pictures.save(
        plots.invariance(invariance.STEPS, result["invariance"]), f"{folder}/top-layer.png"
    )
    pictures.save(plots.invariance(invariance.STEPS, lowest), f"{folder}/first-layer.png")
    rows = [
        invariance.preferred_stimuli(network, layer, [entry["cell"] for entry in own["best"]])
        for layer, own in result["layers"].items()
    ]
    pictures.save(pictures.mosaic(rows, 3), f"{folder}/preferred.png")


if __name__ == "__main__":
    with program():
        tyro.cli(main)
