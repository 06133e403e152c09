"""`jfeat compare`: what differs between runs, beside what came of it."""

import csv
import dataclasses
import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jfeat import config_file, outputs, storage
from jfeat.errors import reading, require
from jfeat.parallel import hosts
from jfeat.report import page, plots, probe
from jfeat.runs import model_file
from jfeat.runs.folder import CONFIG, METRICS, Run
from jfeat.tables import aligned

ABSENT = "-"
_FORMS = {"seconds": ".1f", "objective": ".5g"}
_FORMULA = tuple("=+-@\t\r")  # how one begins in a spreadsheet


class Record(NamedTuple):
    name: str
    settings: dict[str, str]
    figures: dict[str, float]
    curves: dict[str, tuple[Any, Any]]  # by title: x and y
    reuses: bool


def _runs_in(path: storage.PathLike) -> list[str]:
    """A run, or the runs in a sweep's folder."""
    place = storage.locate(path)
    if (place / CONFIG).exists() or not place.is_dir():
        return [str(place)]
    return sorted(str(own) for own in place.iterdir() if (own / CONFIG).exists()) or [str(place)]


def _text(value: Any) -> str:
    whole = isinstance(value, float) and value.is_integer()  # 1 and 1.0 are one setting
    return (
        "x".join(map(str, value))
        if isinstance(value, tuple)
        else str(int(value) if whole else value)
    )


def record_of(path: storage.PathLike) -> Record:
    run = Run(path)
    about, config, metrics, finished = run.about(), run.config(), run.metrics(), run.finished
    settings = dataclasses.asdict(config)
    settings["layers"] = dict(enumerate(settings["layers"]))
    settings = dict(config_file.flattened(settings)) | {"layers": len(config.layers)}
    settings["images"] = f"{about['data']['images']} ({about['data']['checksum'][:6]})"
    for name in ("mesh", "device"):
        used = dict.fromkeys(str(launch[name]) for launch in about.get("launches", ()))
        settings[name] = "+".join(used) or ABSENT
    settings["finished"] = "yes" if finished else "no"
    figures, curves = {}, {}
    with reading(run.path / METRICS, "delete it to do without times and curves"):
        figures["seconds"] = sum(float(line["seconds"]) for line in metrics) or np.nan
        figures["objective"] = np.nan
        for layer in range(1, len(config.layers) + 1):
            own = [
                line for line in metrics if (line["stage"], line.get("layer")) == ("kmeans", layer)
            ]
            if own:
                x, y = ([float(line[name]) for line in own] for name in ("iteration", "objective"))
                curves[f"simple{layer}: objective by iteration"] = x, y
                figures["objective"] = y[-1] if layer == len(config.layers) else np.nan
    network = finished and model_file.load(run.path)
    for name, result in hosts.on_first(
        lambda: probe.saved(run.path, network) if network else {}
    ).items():
        for layer, found in result["layers"].items():
            figures[f"{name}/{layer}"] = found["best"][0]["average_precision"]
            curve = np.linspace(0.01, 1, 100), found["best"][0]["precision"]
            curves[f"{name}/{layer}: precision by recall"] = curve
    texts = {name: _text(value) for name, value in settings.items()}
    return Record(str(path), texts, figures, curves, bool(about["reused"]))


def probe_scores(run: storage.PathLike, patches: str) -> list[float]:
    """Those of each layer in a run's probe with this file."""
    figures, start = record_of(run).figures, probe.name_for(patches) + "/"
    return [score for name, score in figures.items() if name.startswith(start)]


def spread(values: Sequence[float], form: str = ".3f") -> str:
    """A figure, or the median and range of several."""
    if not (values := [value for value in values if not np.isnan(value)]):
        return ABSENT
    low, middle, high = (format(value, form) for value in np.quantile(values, [0, 0.5, 1]))
    return f"{middle} ({low} to {high})" if len(values) > 1 else middle


class Comparison:
    """Runs, in groups that differ only in their seeds."""

    def __init__(self, runs: Sequence[storage.PathLike]) -> None:
        require(runs, "there is no run to compare; give run folders, or a sweep's folder")
        paths = hosts.on_first(lambda: [own for path in runs for own in _runs_in(path)])
        self.records = records = [record_of(path) for path in dict.fromkeys(paths)]
        self.figures = list(dict.fromkeys(name for own in records for name in own.figures))
        self.differing = [
            name
            for name in dict.fromkeys(name for own in records for name in own.settings)
            if len({own.settings[name] for own in records if name in own.settings}) > 1
        ]
        self._shared = [name for name in self.differing if name != "seed"]
        self.groups: dict[tuple[str, ...], list[Record]] = {}
        for own in records:
            self.groups.setdefault(self._settings(own, self._shared), []).append(own)

    def _settings(self, record: Record, names: Sequence[str]) -> tuple[str, ...]:
        return tuple(record.settings.get(name, ABSENT) for name in names)

    def _figures(self, records: Sequence[Record]) -> list[str]:
        return [
            spread([own.figures.get(name, np.nan) for own in records], _FORMS.get(name, ".3f"))
            for name in self.figures
        ]

    def by_run(self) -> list[list[str]]:
        return [["run", *self.differing, *self.figures]] + [
            [
                own.name + " *" * own.reuses,
                *self._settings(own, self.differing),
                *self._figures([own]),
            ]
            for own in self.records
        ]

    def by_group(self) -> list[list[str]]:
        return [["group", *self._shared, "runs", *self.figures]] + [
            [str(number), *settings, str(len(records)), *self._figures(records)]
            for number, (settings, records) in enumerate(self.groups.items(), 1)
        ]

    @property
    def note(self) -> str:
        reused = any(own.reuses for own in self.records)
        return "* took lower layers from another run, and its seconds leave those out" * reused

    def __str__(self) -> str:
        parts = [aligned(self.by_run()), self.note]
        if len(self.groups) < len(self.records):
            parts += ["", "Over seeds, the median and range:", aligned(self.by_group())]
        return "\n".join(parts).strip().replace("\n\n\n", "\n\n")

    def csv(self) -> str:
        """A row for each run. Text that a spreadsheet would take for a formula gets a quote."""
        writer = csv.writer(text := io.StringIO())
        rows: list[list[Any]] = [[outputs.CSV, *self.differing, *self.figures]]
        for own in self.records:
            figures = [own.figures.get(name, np.nan) for name in self.figures]
            rows.append([own.name, *self._settings(own, self.differing), *figures])
        for row in rows:
            cells = ["" if cell == ABSENT or cell != cell else cell for cell in row]
            writer.writerow(
                "'" + c if isinstance(c, str) and c.startswith(_FORMULA) else c for c in cells
            )
        return text.getvalue()

    def page(self) -> str:
        curves = [[own.curves for own in records] for records in self.groups.values()]
        tables = {"Over seeds: the median and range": self.by_group(), "Each run": self.by_run()}
        values = {"tables": tables, "note": self.note, "curves": plots.overlaid(curves)}
        return page.render("comparison.html", title="comparison", **values)

    def write(self, csv: storage.PathLike | None, page: storage.PathLike | None) -> None:
        wanted = [(path, make) for path, make in ((csv, self.csv), (page, self.page)) if path]
        for path, _ in wanted:
            outputs.check(path)
        for path, make in wanted:
            storage.write(path, make())
