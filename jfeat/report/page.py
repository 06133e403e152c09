"""RUN/report.html: one page that needs no other file and runs no script."""

import base64
import logging
from typing import Any

import jinja2
import numpy as np

from jfeat import outputs, storage
from jfeat.data.crops import Crops
from jfeat.errors import InputError, reading, require
from jfeat.inference.cells import members_of
from jfeat.monitor import Monitor
from jfeat.network import Network
from jfeat.parallel import hosts
from jfeat.report import invariance, pictures, plots, probe
from jfeat.report.stimuli import Stimuli, top_stimuli
from jfeat.runs import model_file
from jfeat.runs.folder import METRICS, Run

log = logging.getLogger("jfeat")

BROWSED_GROUPS, BROWSED_CELLS, SHOWN_MEMBERS = 24, 480, 16


def _embedded(picture: Any) -> str:
    return f"data:image/png;base64,{base64.b64encode(pictures.png(picture)).decode()}"


def _cells(network: Network, crops: Crops, probes: dict[str, Any], total: int) -> dict[str, Any]:
    """Figure 4 for each probe of the top layer, and cells to browse."""
    simple, pooled = network.names[-2:]
    members = [row[row >= 0][:SHOWN_MEMBERS].tolist() for row in members_of(network, pooled)]
    count = len(network.layers[-1].filters)
    best = {
        title: {
            name: [entry["cell"] for entry in result["layers"][name]["best"]]
            for name in (simple, pooled)
        }
        for title, result in probes.items()
        if {simple, pooled} <= set(result["layers"])
    }
    largest = np.argsort([-len(row) for row in members], kind="stable")[:BROWSED_GROUPS].tolist()
    browsed = np.unique(np.linspace(0, count - 1, BROWSED_CELLS).astype(int)).tolist()
    groups = sorted({*largest, *(cells[pooled][0] for cells in best.values())})
    singles = {
        *browsed,
        *(c for g in groups for c in members[g]),
        *(c for cells in best.values() for c in cells[simple]),
    }
    found = top_stimuli(network, crops, {simple: sorted(singles), pooled: groups}, total)
    zoom = max(64 // network.crop, 1)

    def means(cells: list[int]) -> np.ndarray:
        return pictures.stretched(np.stack([found[simple, cell].mean for cell in cells]))

    def browse(name: str, cell: int, parts: list[int]) -> dict[str, Any]:
        top: Stimuli = found[name, cell]
        return {
            "cell": cell,
            "mean": pictures.mosaic([means(parts)]),
            "top": pictures.grid(top.crops[:8], 8),
            "files": [crops.manifest.names[image] for image in dict.fromkeys(top.images[:8])],
        }

    figures = {}
    for title, cells in best.items():
        one, group = cells[simple][0], cells[pooled][0]
        preferred = invariance.preferred_stimuli(
            network, simple, cells[simple], means(cells[simple])
        )
        figures[title] = {
            f"Figure 4a: the top stimuli of {simple} cell {one}": pictures.grid(
                found[simple, one].crops[:42], 14, zoom
            ),
            "Figure 4b: the means of the best simple cells' top 100 stimuli": pictures.mosaic(
                [means(cells[simple])], zoom
            ),
            "Their preferred stimuli, by gradient ascent from those means": pictures.mosaic(
                [preferred], zoom
            ),
            f"Figure 4c: the members of {pooled} cell {group}": pictures.grid(
                means(members[group]), 14, zoom
            ),
            "Figure 4d: its top stimuli": pictures.grid(found[pooled, group].crops[:42], 14, zoom),
        }
    return {
        "figures": figures,
        "browse": {
            f"The largest groups of {pooled}, member by member": [
                browse(pooled, g, members[g]) for g in largest
            ],
            f"{len(browsed):,} of the {count:,} cells of {simple}": [
                browse(simple, c, [c]) for c in browsed
            ],
        },
    }


def _grouping(
    layer: int, tau: float, median_size: float, largest: int, singles: int, **_: Any
) -> list:
    return [f"complex{layer}", f"{tau:.2f}", f"{median_size:g}", largest, singles]


def _unlabelled(run: Run, sources: Any, monitor: Monitor) -> Crops | None:
    if sources is not None:
        return Crops(sources, run.config(), monitor=monitor)
    try:
        return Crops(run.about()["data"]["sources"], run.config(), monitor=monitor)
    except InputError as error:
        log.warning("the report has no top stimuli (%s); name some images with --sources", error)
        return None


def write_report(
    run: storage.PathLike,
    sources: Any = None,
    *,
    crops: int = 131_072,
    note: str = "",
    progress: bool = False,
) -> Any:
    """Write a finished run's page, with every probe that it has, and return the page's path."""
    require(crops > 0, f"crops is {crops}; choose 1 or more")
    network, folder = model_file.load(run), Run(run)
    about, metrics = folder.about(), folder.metrics()
    hosts.on_first(lambda: outputs.check(folder.path / "report.html"))
    probes = hosts.on_first(lambda: probe.saved(folder.path, network))
    with reading(folder.path / METRICS, "delete it to do without the training curves"):
        training = plots.training(metrics)
        groupings = [_grouping(**line) for line in metrics if line["stage"] == "grouping"]
    unlabelled = _unlabelled(folder, sources, Monitor(progress))
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("jfeat.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["embedded"] = _embedded
    page = environment.get_template("page.html").render(
        title=folder.path.name,
        note=note,
        about=about,
        groupings=groupings,
        skipped=folder.unused(),
        filters=pictures.filters(network),
        groups=pictures.groups(network),
        training=training,
        probes=probes,
        rows=probe.rows,
        curves=plots.precision_recall,
        invariance=lambda cells: plots.invariance(invariance.STEPS, cells),
        cells=unlabelled and _cells(network, unlabelled, probes, crops),
    )
    hosts.on_first(lambda: storage.write(folder.path / "report.html", page))
    return folder.path / "report.html"
