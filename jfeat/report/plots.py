"""Curves, drawn without pyplot's global state."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure


def panels(rows: int, columns: int, width: float = 3.2, height: float = 2.6) -> tuple[Figure, Any]:
    figure = Figure((width * columns, height * rows), dpi=100, layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False)
    for one in axes.flat:
        one.spines[["top", "right"]].set_visible(False)
    return figure, axes


def precision_recall(result: Mapping[str, Any]) -> Figure:
    """Figure 3c, from a probe's result."""
    figure, ((axes,),) = panels(1, 1, 7.5, 4)
    series = {
        **{name: layer["best"] for name, layer in result["layers"].items()},
        **result.get("controls", {}),
    }
    for colour, (name, entries) in enumerate(series.items()):
        for rank, entry in enumerate(entries):
            label = None if rank else f"{name} ({entry['average_precision']:.3f})"
            axes.plot(
                np.linspace(0.01, 1, 100),
                entry["precision"],
                f"C{colour}",
                alpha=0.35 if rank else 1,
                label=label,
            )
    axes.axhline(result["chance"], color="grey", linestyle=":", label="chance")
    axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, 1.02))
    figure.legend(loc="outside right upper", frameon=False, fontsize=8)
    return figure


def confusion(result: Mapping[str, Any]) -> Figure:
    """A classifier's confusion matrix, shaded by the share of each true class."""
    counts, names = np.array(result["confusion"]), result["classes"]
    figure, ((axes,),) = panels(1, 1, 6, 5.5)
    shares = counts / counts.sum(axis=1, keepdims=True).clip(1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    axes.set(xlabel="predicted", ylabel="true")
    if len(names) <= 20:
        labels: dict[str, Any] = {"labels": [name[:24] for name in names], "parse_math": False}
        axes.set_xticks(range(len(names)), rotation=90, **labels)
        axes.set_yticks(range(len(names)), **labels)
        for (i, j), count in np.ndenumerate(counts):
            colour = "white" if shares[i, j] > 0.5 else "black"
            axes.text(j, i, str(count), ha="center", va="center", color=colour, fontsize=7)
    return figure


def training(metrics: list[dict[str, Any]]) -> Figure | None:
    """Each layer's objective and dead cells, by iteration."""
    steps = [line for line in metrics if line["stage"] == "kmeans"]
    if not (layers := sorted({line["layer"] for line in steps})):
        return None
    figure, axes = panels(1, 2 * len(layers), 2.6, 2.3)
    for pair, layer in zip(axes.reshape(-1, 2), layers, strict=True):
        own = [line for line in steps if line["layer"] == layer]
        for one, name, title in zip(
            pair, ("objective", "empty"), ("left unexplained", "dead cells"), strict=True
        ):
            one.plot([line["iteration"] for line in own], [line[name] for line in own], marker=".")
            one.set(xlabel="iteration", title=f"simple{layer}: {title}")
        pair[1].set_ylim(-0.5, max(5, *(1.1 * line["empty"] for line in own)))
    return figure


def overlaid(groups: list[list[dict[str, Any]]]) -> Figure | None:
    """A panel for each title among the runs' curves, with a colour for each group of runs."""
    titles = list(dict.fromkeys(title for runs in groups for curves in runs for title in curves))
    if not titles:
        return None
    figure, axes = panels(-(-len(titles) // 2), 2, 4.8, 3.2)
    named, lines = dict(zip(titles, axes.flat, strict=False)), {}
    for number, runs in enumerate(groups):
        style = {"color": f"C{number}", "linestyle": ("-", "--", ":")[number // 10 % 3]}
        for title, curve in (pair for curves in runs for pair in curves.items()):
            (lines[f"group {number + 1}"],) = named[title].plot(*curve, linewidth=1, **style)
            named[title].set_title(title, parse_math=False, fontsize=10)
    axes.flat[-1].set_visible(len(titles) % 2 == 0)
    figure.legend(lines.values(), lines, loc="outside right upper", frameon=False, fontsize=8)
    return figure


def invariance(steps: Mapping[str, np.ndarray], cells: Mapping[str, Mapping[str, Any]]) -> Figure:
    """Response, as a share of its peak, and average precision under each change."""
    figure, axes = panels(2, len(steps), 2.7, 2.4)
    for (top, bottom), (change, values) in zip(axes.T, steps.items(), strict=True):
        for name, curves in cells.items():
            response = np.array(curves[change]["response"])
            top.plot(values, response / np.abs(response).max(), label=name)
            bottom.plot(values, curves[change]["average_precision"])
        top.axhline(0.5, color="grey", linestyle=":")
        bottom.set(xlabel=change, ylim=(0, 1))
    axes[0, 0].set(ylabel="response above clutter")
    axes[1, 0].set(ylabel="average precision")
    figure.legend(
        *axes[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False
    )
    return figure
