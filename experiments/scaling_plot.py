"""The figure of scaling.py: a row of panels for each problem, mode and kind of device."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from jfeat.parallel.mesh import parse_shape
from jfeat.report import plots

Line = dict[str, Any]


def _by(lines: Iterable[Line], key: Callable[[Line], Any]) -> dict[Any, list[Line]]:
    return {name: list(own) for name, own in itertools.groupby(sorted(lines, key=key), key)}


def _place(line: Line) -> tuple[int, int]:
    """Devices, and the model axis, which names a family of meshes."""
    return line["devices"], parse_shape(line["mesh"])[1]


def speed_ups(lines: list[Line]) -> dict[int, np.ndarray]:
    """For each model axis, rows of: devices; the least, median and most speed-up over the smallest
    run; and the planner's. Under weak scaling, the work counts as growing with the devices."""
    points = _by(lines, _place)
    (least, _), smallest = next(iter(points.items()))
    base = np.median([line["seconds"] for line in smallest])
    families: dict[int, list[Any]] = {}
    for (devices, model), own in points.items():
        work = devices / least if own[0]["mode"] == "weak" else 1
        seconds = np.quantile([line["seconds"] for line in own], [1, 0.5, 0])
        predicted = np.median([line["predicted"] for line in own])
        families.setdefault(model, []).append(
            [devices, *(work * base / np.append(seconds, predicted))]
        )
    return {model: np.array(rows) for model, rows in families.items()}


def _lines(speed: Any, efficiency: Any, lines: list[Line]) -> None:
    counts = np.unique([line["devices"] for line in lines])
    for axes, ideal in ((speed, counts / counts[0]), (efficiency, np.ones(len(counts)))):
        axes.plot(counts, ideal, color="grey", linestyle=":", label="ideal")
        for colour, (model, rows) in enumerate(speed_ups(lines).items()):
            devices = rows[:, 0]
            low, middle, high, predicted = rows[:, 1:].T / (
                1 if axes is speed else devices / counts[0]
            )
            spread, style = (middle - low, high - middle), {"color": f"C{colour}"}
            axes.errorbar(
                devices, middle, spread, marker="o", capsize=3, label=f"N×{model}", **style
            )
            axes.plot(devices, predicted, "x--", label=f"N×{model}, predicted", **style)
        axes.set_xscale("log", base=2)
        axes.set_xticks(counts, map(str, counts))
        axes.set(xlabel="devices")
    speed.set_yscale("log", base=2)
    speed.yaxis.set_major_formatter("{x:g}")
    speed.legend(frameon=False, fontsize=7)
    speed.set(ylabel="speed-up")
    efficiency.set(ylabel="efficiency", ylim=(0, None))


def _stages(axes: Any, lines: list[Line]) -> None:
    points = list(_by(lines, _place).values())
    below = np.zeros(len(points))
    for name in dict.fromkeys(name for line in lines for name in line["stages"]):
        seconds = [np.median([line["stages"].get(name, 0) for line in own]) for own in points]
        axes.bar([own[0]["mesh"] for own in points], seconds, bottom=below, label=name)
        below += seconds
    axes.set(xlabel="mesh", ylabel="seconds")
    axes.legend(frameon=False, fontsize=7, loc="upper left", bbox_to_anchor=(1, 1))


def draw(lines: list[Line]) -> Any:
    studies = _by(lines, "{problem}\n{mode} scaling on {device}".format_map)
    figure, axes = plots.panels(len(studies), 3, 4, 3.2)
    for (title, own), (speed, efficiency, stages) in zip(studies.items(), axes, strict=True):
        speed.set_title(title, fontsize=9, parse_math=False)
        _lines(speed, efficiency, own)
        _stages(stages, own)
    return figure
