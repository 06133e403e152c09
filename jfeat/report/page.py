"""RUN/report.html: one page that needs no other file and runs no script."""

import base64
import logging
from collections.abc import Iterator
from typing import Any

import jinja2

from jfeat import outputs, storage
from jfeat.data.crops import Crops
from jfeat.errors import InputError, reading, require
from jfeat.monitor import Monitor
from jfeat.network import Network, side_of
from jfeat.parallel import hosts
from jfeat.report import classifiers, invariance, pictures, plots, probe
from jfeat.report.gallery import gallery
from jfeat.report.inspection import sheet_of
from jfeat.runs import model_file
from jfeat.runs.folder import METRICS, Run

log = logging.getLogger("jfeat")


def _embedded(picture: Any) -> str:
    return f"data:image/png;base64,{base64.b64encode(pictures.png(picture)).decode()}"


def render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("jfeat.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["embedded"] = _embedded
    return environment.get_template(template).render(**values)


def _layers(network: Network) -> Iterator[list[str]]:
    """A row about each layer."""
    for count, layer in enumerate(network.layers, 1):
        below, side = network.lowest(count - 1), side_of(network.lowest(count))
        size, (d, m) = layer.field.size, layer.whitener.matrix.shape
        yield [
            str(count),
            f"{size} × {size} × {d // size**2} of {below.names[-1] if below.layers else 'pixels'}",
            f"{side} × {side}",
            f"{m:,}",
            f"{layer.cells:,} ({layer.activation})",
            f"{len(layer.groups.members):,}" if layer.groups else "none",
        ]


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
    page = render(
        "page.html",
        title=folder.path.name,
        note=note,
        about=about,
        network=network,
        layers=_layers(network),
        sheet=unlabelled and sheet_of(unlabelled, 3),
        own_images=sources is None,
        classifiers=hosts.on_first(lambda: classifiers.saved(folder.path)),
        accuracies=classifiers.rows,
        scope=classifiers.scope,
        confusion=plots.confusion,
        groupings=groupings,
        skipped=folder.unused(),
        filters=pictures.filters(network),
        groups=network.layers[0].groups and pictures.groups(network),
        training=training,
        probes=probes,
        rows=probe.rows,
        curves=plots.precision_recall,
        invariance=lambda cells: plots.invariance(invariance.STEPS, cells),
        cells=unlabelled and gallery(network, unlabelled, probes, crops),
    )
    hosts.on_first(lambda: storage.write(folder.path / "report.html", page))
    return folder.path / "report.html"
