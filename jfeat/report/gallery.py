"""The top layer's cells in pictures: those that probes chose, and the best of the others."""

from typing import Any

import numpy as np

from jfeat.data.crops import Crops
from jfeat.inference.cells import members_of
from jfeat.network import Network, side_of
from jfeat.report import invariance, pictures, probe
from jfeat.report.stimuli import Stimuli, selectivity, top_stimuli

BROWSED = {"simple": 480, "complex": 24}
SHOWN_MEMBERS = 16

Ranking = dict[int, str]  # cells, best first, each with its score in words


def _ranked(
    network: Network, crops: Crops, name: str, probes: dict[str, Any], total: int
) -> tuple[str, Ranking]:
    """What a layer's cells are ranked by, and the first few."""
    count = BROWSED[name.rstrip("0123456789")]
    scored = [
        (-score, cell, title)
        for title, result in probes.items()
        if name in result["layers"]
        for cell, score in probe.ranking(result["layers"][name])
    ]
    ranking: Ranking = {}
    for negated, cell, title in sorted(scored):
        ranking.setdefault(
            cell, f"average precision {-negated:.3f} for {title}, on the choosing half"
        )
    if len(ranking) >= min(count, len(members_of(network, name))):
        return "probe score", dict(list(ranking.items())[:count])
    scores = selectivity(network, crops, name, total)
    for cell in np.argsort(-scores, kind="stable")[:count].tolist():
        ranking.setdefault(cell, f"selectivity {scores[cell]:.2f}")
    by = "probe score, then by " * bool(scored) + "selectivity (the skewness of their responses)"
    return by, dict(list(ranking.items())[:count])


def gallery(network: Network, crops: Crops, probes: dict[str, Any], total: int) -> dict[str, Any]:
    """Figure 4 for each probe of the top layer, and cells to browse."""
    names = network.names_of(-1)
    simple, total = names[0], max(total * 16 // max(side_of(network) ** 2, 16), 1)
    tables = {name: members_of(network, name) for name in names}

    def parts(name: str, cell: int) -> list[int]:
        return [member for member in tables[name][cell, :SHOWN_MEMBERS].tolist() if member >= 0]

    best = {
        title: {name: [entry["cell"] for entry in result["layers"][name]["best"]] for name in names}
        for title, result in probes.items()
        if set(names) <= set(result["layers"])
    }
    ranked = {name: _ranked(network, crops, name, probes, total) for name in names}
    wanted = {
        name: {*ranked[name][1], *(cell for cells in best.values() for cell in cells[name])}
        for name in names
    }
    wanted[simple] |= {part for cell in wanted[names[-1]] for part in parts(names[-1], cell)}
    found = top_stimuli(network, crops, {name: sorted(wanted[name]) for name in names}, total)
    zoom = max(64 // network.crop, 1)

    def means(cells: list[int]) -> np.ndarray:
        return pictures.stretched(np.stack([found[simple, cell].mean for cell in cells]))

    def browse(name: str, cell: int, score: str) -> dict[str, Any]:
        top: Stimuli = found[name, cell]
        return {
            "title": f"Cell {cell}: {score}",
            "mean": pictures.mosaic([means(parts(name, cell))]),
            "top": pictures.grid(top.crops[:8], 8),
            "files": [crops.manifest.names[image] for image in top.images[:8]],
        }

    def figure_4(cells: dict[str, list[int]]) -> dict[str, np.ndarray]:
        one, usual = cells[simple][0], means(cells[simple])
        tiles = {
            f"Figure 4a: the top stimuli of {simple} cell {one}": found[simple, one].crops[:42],
            "Figure 4b: the means of the best simple cells' top stimuli": usual,
            "Their preferred stimuli, by gradient ascent from those means": (
                invariance.preferred_stimuli(network, simple, cells[simple], usual)
            ),
        }
        for pooled in names[1:]:
            group = cells[pooled][0]
            tiles[f"Figure 4c: the members of {pooled} cell {group}"] = means(parts(pooled, group))
            tiles["Figure 4d: its top stimuli"] = found[pooled, group].crops[:42]
        return tiles

    return {
        "figures": {
            title: {text: pictures.grid(tiles, 14, zoom) for text, tiles in figure_4(cells).items()}
            for title, cells in best.items()
        },
        "browse": {
            f"The first {len(ranking):,} of the {len(tables[name]):,} cells of {name}, by {by}": [
                browse(name, *entry) for entry in ranking.items()
            ]
            for name, (by, ranking) in reversed(ranked.items())
        },
    }
