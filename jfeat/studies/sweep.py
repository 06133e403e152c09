"""A grid of settings and seeds as runs in one folder, which share what layers they can."""

import dataclasses
import itertools
import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jfeat import config_file, storage
from jfeat.config import Config
from jfeat.data.sources import digest, specs_of
from jfeat.errors import reading, require
from jfeat.parallel import hosts
from jfeat.parallel.mesh import MeshLike
from jfeat.report import probe, probe_set
from jfeat.runs import model_file
from jfeat.runs.folder import Run
from jfeat.runs.settings import layer_sizes
from jfeat.training.trainer import train

log = logging.getLogger("jfeat")

MOST = 10_000  # runs in a sweep
_KEYS = ("sources", "patches", "seeds", "settings", "grid", "variants")


class Point(NamedTuple):
    """One run of a sweep."""

    name: str  # of its folder
    config: Config
    sources: Sequence[str]
    reuse: str | None = None  # by default, any finished run of the sweep that has the same layers


def _folder_name(labels: Sequence[str]) -> str:
    name = ",".join(re.sub(r"[^\w=.+-]+", "_", label).strip("_.") for label in labels if label)
    return name if len(name.encode()) <= 200 else f"{name[:40]}-{digest([name])}"


def expand(
    config: Config,
    sources: Sequence[str],
    *,
    seeds: Sequence[int] = (),
    grid: Mapping[str, Any] | None = None,
    variants: Mapping[str, Mapping[str, Any]] | None = None,
) -> list[Point]:
    """Each variant at each combination of the grid's values, for each seed."""
    axes = dict(config_file.flattened(grid or {}))
    require(not (seeds and "seed" in axes), "seeds are given twice; take seed out of the grid")
    axes = {"seed": seeds or [config.seed]} | axes
    count = len(variants or [None])
    for name, values in axes.items():
        listed = isinstance(values, list | tuple | range) and len(values)
        require(listed, f"{name} is {values!r}; give a list of the values to try, such as [1, 2]")
        count *= len(values)
    require(count <= MOST, f"the sweep has {count:,} runs; keep it to {MOST:,}")
    points = []
    for seed, *values in itertools.product(*axes.values()):
        cell = dict(zip(list(axes)[1:], values, strict=True))
        for variant, changes in (variants or {"": {}}).items():
            require(isinstance(changes, Mapping), f"write the variant as [variants.{variant}]")
            both = (cell.keys() | {"seed"}) & dict(config_file.flattened(changes)).keys()
            require(not both, f"variant {variant} sets {', '.join(both)}, which the sweep varies")
            name = _folder_name([variant, *(f"{k}={v}" for k, v in cell.items()), f"seed={seed}"])
            with reading(f"the run {name}", "mend its settings"):
                own = config_file.changed(
                    config_file.changed(config, changes), cell | {"seed": seed}
                )
                layer_sizes(own)
            points.append(Point(name, own, sources))
    require(len({p.name for p in points}) == len(points), "two runs have one name; drop a repeat")
    return points


def read(path: str, sources: Sequence[str] = ()) -> tuple[list[Point], str | None]:
    """A sweep file's runs, and its file of labelled patches. Its paths start at its own folder."""
    found = config_file.parsed(path)

    def located(name: Any) -> str:
        require(isinstance(name, str), f"{name!r} is no path; put it in quotes")
        far = storage.is_remote(name) or name.startswith("tfds:")
        return name if far else os.path.join(os.path.dirname(path), os.path.expanduser(name))

    with reading(path, "write it as docs/experiments.md shows"):
        for name in found:
            config_file.check_name(name, _KEYS)
        own = found.get("sources", [])
        sources = sources or [located(name) for name in (own if isinstance(own, list) else [own])]
        require(sources, 'it names no images; add sources = ["FOLDER"]')
        config = config_file.changed(Config(), found.get("settings", {}))
        axes = {name: found[name] for name in ("seeds", "grid", "variants") if name in found}
        return expand(config, sources, **axes), found.get("patches") and located(found["patches"])


def part_of(part: str | None) -> tuple[int, int]:
    """This job's number and the count of jobs, from "I/N" or else from a Slurm array."""
    if part is None and "SLURM_ARRAY_TASK_ID" in os.environ:
        index, first, last, count = (
            int(os.environ[f"SLURM_ARRAY_TASK_{name}"]) for name in ("ID", "MIN", "MAX", "COUNT")
        )
        require(last - first + 1 == count, "the array has gaps; give --array 0-N, or --part I/N")
        return index - first, count
    given = re.fullmatch(r"(\d+)/(\d+)", part or "0/1")
    require(given and int(given[1]) < int(given[2]), f"part is {part}; give I/N, from 0/N on")
    assert given
    return int(given[1]), int(given[2])


def _shared_layers(point: Point, other: Point) -> int:
    """How many of a run's lower layers the other run learns just as it would."""
    mine, theirs = (
        (dataclasses.replace(p.config, layers=()), sorted(p.sources), p.reuse)
        for p in (point, other)
    )
    same = [a == b for a, b in zip(point.config.layers[:-1], other.config.layers, strict=False)]
    return [*same, False].index(False) if mine == theirs else 0


def _is_done(point: Point, run: Run) -> bool:
    return (
        run.finished
        and run.config() == point.config
        and run.about()["data"]["sources"] == specs_of(point.sources)
    )


def _donor(point: Point, points: Sequence[Point], folder: Any) -> str | None:
    """Nobody waits for a shared layer: to learn it again takes no longer, and gives the same."""
    if hosts.on_first((folder / point.name / "config.json").exists):
        about = Run(folder / point.name).about()
        return about["reused"] and about["launches"][0]["from"]
    for other in sorted(points, key=lambda other: -_shared_layers(point, other)):
        if _shared_layers(point, other) and _is_done(other, Run(folder / other.name)):
            return str(folder / other.name)
    return None


def _each(
    points: Sequence[Point], own: Sequence[Point], folder: Any, mesh: MeshLike
) -> Iterator[Any]:
    for number, point in enumerate(own, 1):
        path = folder / point.name
        done = _is_done(point, Run(path))
        if hosts.is_first():
            log.info("run %d of %d, %s%s", number, len(own), point.name, ": finished" * done)
        if not done:
            reuse = point.reuse or _donor(point, points, folder)
            train(list(point.sources), point.config, out=path, mesh=mesh, reuse=reuse)
        yield path


def run(
    points: Sequence[Point],
    out: storage.PathLike,
    *,
    patches: str | None = None,
    mesh: MeshLike = None,
    part: tuple[int, int] = (0, 1),
) -> list[Any]:
    """Train and probe the runs of one part of a sweep, unless that is done. Returns their paths."""
    labelled = probe_set.load(patches) if patches else None  # a bad file fails before training
    first, last = (len(points) * (part[0] + i) // part[1] for i in (0, 1))
    paths, name = [], probe.name_for(patches or "")
    for path in _each(points, points[first:last], storage.locate(out), mesh):
        if labelled and not hosts.on_first(probe.path_of(path, name).exists):
            probe.save(path, name, probe.probe(model_file.load(path), labelled, mesh=mesh))
        paths.append(path)
    return paths
