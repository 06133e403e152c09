"""The command line. Each command imports what it needs, so that --help answers at once."""

import argparse
import functools
import shlex
import sys
from typing import Annotated, Any, Literal

import tyro
from tyro.conf import Positional

from jfeat.config import Config
from jfeat.errors import InputError, require
from jfeat.program import program

Sources = Positional[list[str]]
Settings = Annotated[Config, tyro.conf.arg(name="")]
SettingsFile = Annotated[str | None, tyro.conf.arg(name="config")]


def _say(text: object) -> None:
    from jfeat.parallel.hosts import is_first

    if is_first():
        print(str(text).encode(errors="backslashreplace").decode(), flush=True)  # any file name


def demo(out: str = "runs/demo") -> None:
    """Run the whole stack, offline, on pictures that ship with scikit-image.

    Args:
        out: The run folder.
    """
    with program():
        from jfeat.report.demo import run_demo

        _say(run_demo(out))


def train(
    sources: Sources,
    out: str,
    file: SettingsFile = None,
    mesh: str | None = None,
    reuse: Annotated[str | None, tyro.conf.arg(name="from")] = None,
    cache_gb: float | None = None,
    profile: bool = False,
    tensorboard: bool = False,
    config: Settings = Config(),
) -> None:
    """Learn a network from unlabelled images. Run the same command again to resume.

    Args:
        sources: Folders, images, archives, videos, arrays of images, or tfds:NAME_OR_PATH[@SPLIT].
        out: The run folder.
        file: A TOML file of settings, or a run's config.json to repeat it. Flags override it.
        mesh: DATAxMODEL; by default, all devices share the rows.
        reuse: A finished run, whose lower layers are taken where their settings are the same.
        cache_gb: Room on each device for whitened rows; by default 1 GB on a CPU.
        profile: Write a JAX trace into the run folder.
        tensorboard: Log the metrics for TensorBoard too.
    """
    with program():
        import jfeat
        from jfeat.studies.repeats import Repeat

        repeat = Repeat(file, config, sources, mesh, reuse)
        cache = None if cache_gb is None else int(cache_gb * 2**30)
        jfeat.train(
            repeat.sources,
            config,
            out=out,
            mesh=repeat.mesh,
            reuse=repeat.reuse,
            cache_bytes=cache,
            profile=profile,
            tensorboard=tensorboard,
        )
        repeat.check(out)
        _say(f"The model is in {out}. To look at its cells: jfeat report {shlex.quote(out)}")


def inspect(
    sources: Sources,
    out: str = "crops.png",
    all: bool = False,
    colour: bool = Config.colour,
    crop: int = Config.crop,
    thumbnail: tuple[int, int] = Config.thumbnail,
    frame_rate: float = Config.frame_rate,
) -> None:
    """Show what a run would see: counts, sizes, what is unused and why, and a sheet of crops.

    Args:
        sources: As for train, which then need not decode them again.
        out: FILE.png, for the sheet.
        all: Name everything that is unused, not just a few for each reason.
        colour: As for train.
        crop: As for train.
        thumbnail: As for train.
        frame_rate: As for train.
    """
    with program():
        from jfeat.report import inspection

        config = Config(colour=colour, crop=crop, thumbnail=thumbnail, frame_rate=frame_rate)
        text, refusal = inspection.inspect(sources, out, config, everything=all, progress=True)
        _say(text)
        if refusal:
            raise refusal


def probe(
    run: Positional[str],
    patches: str | None = None,
    positives: str | None = None,
    negatives: str | None = None,
    name: str | None = None,
    fill: float = 0.64,
    layer: str | None = None,
    mesh: str | None = None,
) -> None:
    """Find the cells that detect a class, and write RUN/probes/NAME.json.

    Args:
        run: A finished run.
        patches: An .npz file with images, labels, split and perhaps groups.
        positives: A source of pictures with the object in the middle.
        negatives: A source of pictures without it.
        name: By default, that of the patches' or positives' file.
        fill: The share of a positive's short side that frames the object.
        layer: By default, the top simple and complex cells.
        mesh: DATAxMODEL; by default, all devices.
    """
    with program():
        import jfeat
        from jfeat import outputs
        from jfeat.parallel import hosts
        from jfeat.report import probe, probe_set

        require(
            bool(positives) == bool(negatives) != bool(patches),
            "give either --patches FILE.npz, or both --positives and --negatives",
        )
        network = jfeat.load(run)
        name = name or probe.name_for(patches or positives or "")
        hosts.on_first(lambda: outputs.check(probe.path_of(run, name)))
        labelled = (
            probe_set.load(patches)
            if patches
            else probe_set.build(positives, negatives, network, fill=fill, progress=True)
        )
        result = probe.probe(network, labelled, layer=layer, mesh=mesh, progress=True)
        probe.save(run, name, result)
        _say(f"{probe.summary(result)}\nWrote {probe.path_of(run, name)}")


def report(run: Positional[str], sources: list[str] | None = None, crops: int = 131_072) -> None:
    """Write RUN/report.html: filters, groups, training curves, probes, and what each cell likes.

    Args:
        run: A finished run.
        sources: Unlabelled images to search for top stimuli; by default, those it learned from.
        crops: How many crops of them to search.
    """
    with program():
        from jfeat.report.page import write_report

        _say(f"Wrote {write_report(run, sources, crops=crops, progress=True)}")


def encode(
    run: Positional[str],
    source: Positional[str],
    out: str,
    layer: str | None = None,
    mesh: str | None = None,
) -> None:
    """Write a row of responses for each image, and the rows' names beside it.

    Args:
        run: A finished run.
        source: Images of any size. Each one's central square is scaled to the network's input.
        out: FILE.npy. The names go into FILE.names.json.
        layer: simple1, complex1, simple2, ...; by default, the top simple cells.
        mesh: DATAxMODEL; by default, all devices.
    """
    with program():
        import jfeat
        from jfeat.inference.encoding import encode_to_file

        _say(
            f"Wrote {out} and "
            f"{encode_to_file(jfeat.load(run), source, out, layer=layer, mesh=mesh, progress=True)}"
        )


def detect(
    run: Positional[str],
    sources: Sources,
    out: str,
    probe: str | None = None,
    pictures: str | None = None,
    smallest: float | None = None,
    min_score: float = 0.05,
    layer: str | None = None,
) -> None:
    """Run the cell that a probe chose over whole images, and write the boxes that it finds.

    Args:
        run: A finished run that has been probed.
        sources: Images of any size.
        out: FILE.json, with each image's boxes [x, y, width, height] and scores, best first.
        probe: The probe's name, if the run has several.
        pictures: A folder for a picture of each image that has a hit, with its boxes.
        smallest: The side of the smallest box, in pixels; by default, the network's input.
        min_score: Leave out weaker hits.
        layer: By default, that of the probe's best cell.
    """
    with program():
        from jfeat.report.hits import detect_to_file

        options = {"smallest": smallest, "min_score": min_score, "progress": True}
        _say(detect_to_file(run, sources, probe, out, layer=layer, folder=pictures, **options))


def classify(
    run: Positional[str],
    train: list[str] | None = None,
    test: list[str] | None = None,
    name: str = "classifier",
    layers: tuple[str, ...] = (),
    grid: int | None = None,
    blur: float | None = None,
    mirror: bool = False,
    seed: int = 0,
    out: str | None = None,
    mesh: str | None = None,
) -> None:
    """Train a linear classifier on a run's features, or label images with a saved one.

    Args:
        run: A finished run.
        train: Images of any size, with a folder for each class or TFDS labels.
        test: Images to label. Those that are of a known class are also scored.
        name: Of the classifier, in RUN/classifiers.
        layers: Whose maps are the features; by default, the top simple cells and each lower output.
        grid: Regions along a side that each map is averaged over; by default 3.
        blur: How far regions overlap, as a share of their side; by default 0.5, and 0 for none.
        mirror: Treat an image and its mirror image alike.
        seed: Draws the held-out rows.
        out: FILE.json for the result; by default, RUN/classifiers/NAME.json.
        mesh: DATAxMODEL; by default, all devices.
    """
    with program():
        from jfeat.report import classifiers
        from jfeat.runs.classifier_file import path_of

        pooling: dict[str, Any] = {"grid": grid, "blur": blur, "mirror": mirror or None}
        result = classifiers.classify(
            run,
            train=train,
            test=test,
            name=name,
            layers=layers,
            seed=seed,
            out=out,
            mesh=mesh,
            progress=True,
            **{option: value for option, value in pooling.items() if value is not None},
        )
        _say(f"{classifiers.summary(result)}\nWrote {out or path_of(run, name, '.json')}")


def kmeans(
    files: Positional[list[str]],
    k: int,
    objective: Literal["gain-shape", "spherical", "euclidean"],
    out: str,
    iterations: int = 10,
    seed: int = 0,
    init: str = "kmeans++",
    weights: str | None = None,
    tolerance: float = 0.0,
    restarts: int = 1,
    batch_size: int | None = None,
    top: int | None = None,
    precision: Literal["int8", "bfloat16", "float32"] | None = None,
    kernel: Literal["portable", "hopper", "tpu"] | None = None,
    mesh: str | None = None,
) -> None:
    """Cluster rows, and write centroids, labels, scores and sizes. Run it again to resume.

    Args:
        files: Arrays [rows, d] in .npy, .npz, safetensors or Parquet files, in the order that the
            labels will have. They may exceed memory. FILE#NAME chooses an array or column.
        k: How many centroids.
        objective: The largest |dot|, the largest cosine, or the smallest distance.
        out: A folder for the results.
        iterations: Passes over all rows.
        seed: The same seed gives the same result.
        init: kmeans++, rows, gaussian, or an .npy file of centroids.
        weights: An .npy file with a weight for each row.
        tolerance: Stop once a pass lowers the objective by less than this share of it.
        restarts: Fit from this many starts, and keep the lowest objective.
        batch_size: Update after each random batch of this many rows.
        top: Also write each row's best few centroids.
        precision: Search every row in every pass, starting at this precision.
        kernel: By default, the fastest known to work on this device.
        mesh: DATAxMODEL; by default, all devices share the rows.
    """
    with program():
        from jfeat.clustering.files import cluster_files
        from jfeat.clustering.passes import Learner

        how = Learner(objective, precision, kernel, batch_size=batch_size)
        options = {
            "iterations": iterations,
            "tolerance": tolerance,
            "restarts": restarts,
            "init": init,
            "weights": weights,
            "top": top,
        }
        _say(cluster_files(files, k, how, out, seed=seed, mesh=mesh, **options))  # type: ignore[arg-type]


def assign(
    fit: Positional[str],
    files: Positional[list[str]],
    out: str,
    top: int | None = None,
    objective: Literal["gain-shape", "spherical", "euclidean"] | None = None,
    mesh: str | None = None,
) -> None:
    """Label new rows by the centroids that jfeat kmeans found, and write labels, scores and sizes.

    Args:
        fit: The folder of a finished fit.
        files: As for kmeans.
        out: Another folder, for the results.
        top: Also write each row's best few centroids.
        objective: Only for a folder that does not record it.
        mesh: DATAxMODEL; by default, all devices share the rows.
    """
    with program():
        from jfeat.clustering.files import assign_files

        _say(assign_files(fit, files, out, top=top, objective=objective, mesh=mesh))


def sweep(
    file: Positional[str],
    out: str,
    sources: list[str] | None = None,
    part: str | None = None,
    mesh: str | None = None,
    dry_run: bool = False,
) -> None:
    """Train and probe a grid of settings and seeds. Run it again to finish what is left.

    Args:
        file: A TOML file; see docs/experiments.md.
        out: A folder, which gets a run folder for each point.
        sources: In place of the file's.
        part: I/N: only part I of N, counted from 0. A Slurm array gives it by itself.
        mesh: DATAxMODEL; by default, all devices share the rows.
        dry_run: Only list the runs.
    """
    with program():
        from jfeat.studies import comparison, sweep

        (points, patches), own = sweep.read(file, sources or ()), sweep.part_of(part)
        if dry_run:
            return _say("\n".join(point.name for point in points))
        if runs := sweep.run(points, out, patches=patches, mesh=mesh, part=own):
            _say(comparison.Comparison(runs))


def compare(runs: Positional[list[str]], csv: str | None = None, page: str | None = None) -> None:
    """Print the settings that differ between runs, beside their time, objective and probe scores.

    Args:
        runs: Run folders, or folders of them.
        csv: FILE.csv, for a row about each run.
        page: FILE.html, for the tables and the curves overlaid.
    """
    with program():
        from jfeat.parallel import hosts
        from jfeat.studies.comparison import Comparison

        found = Comparison(runs)
        hosts.on_first(lambda: found.write(csv, page))
        _say(found)


def plan(
    devices: tuple[int, ...] = (),
    mesh: str | None = None,
    accelerator: Literal["a100", "h100", "h200"] | None = None,
    memory_gb: float | None = None,
    rate: float | None = None,
    link: float | None = None,
    images: int = 0,
    file: SettingsFile = None,
    config: Settings = Config(),
) -> None:
    """Predict a run's memory and time on each mesh of some devices, which need not exist.

    Args:
        devices: How many; by default, those here. With several counts, the best mesh of each.
        mesh: DATAxMODEL: only this one.
        accelerator: Take its published figures, in place of measuring the devices here.
        memory_gb: Of one accelerator, which is otherwise an H100 unless another is named.
        rate: Trillions of operations a second that such a one's search sustains.
        link: Gbit/s from a device to other hosts.
        images: How many there are to decode and hold.
        file: As for train.
    """
    with program():
        import jax

        from jfeat.parallel.mesh import parse_shape
        from jfeat.planning import ranking
        from jfeat.runs.settings import layer_sizes

        require(not (mesh and devices), "give either --devices or --mesh")
        counts = sorted(devices or [jax.device_count()])
        shapes = [[parse_shape(mesh)]] if mesh else list(map(ranking.shapes_of, counts))
        layer_sizes(config)
        rates = ranking.rates_for(accelerator, memory_gb, rate, link)
        alone, *found = (ranking.ranked(config, own, rates, images) for own in [[(1, 1)], *shapes])
        _say(ranking.describe(found, alone[0], rates))


def _with_defaults(command: Any, file: str) -> Any:
    """A command whose settings begin as those in a file."""
    from jfeat import config_file

    try:
        given = functools.partial(command, config=config_file.read(file).config)
    except InputError as error:
        print(f"jfeat: {error}", file=sys.stderr)
        sys.exit(2)
    given.__doc__ = command.__doc__
    return given


def main() -> None:
    early = argparse.ArgumentParser("jfeat", add_help=False, allow_abbrev=False)
    early.add_argument("--config")
    early.add_argument("--version", action="store_true")
    if (given := early.parse_known_args()[0]).version:
        from importlib.metadata import version

        return print(f"jfeat {version('jfeat')}, with jax {version('jax')}")
    every = demo, inspect, train, probe, report, encode, detect, classify, kmeans, assign
    commands: dict[str, Any] = {f.__name__: f for f in (*every, sweep, compare, plan)}
    if given.config and sys.argv[1] in ("train", "plan"):
        commands[sys.argv[1]] = _with_defaults(commands[sys.argv[1]], given.config)
    tyro.extras.subcommand_cli_from_dict(
        commands,
        prog="jfeat",
        description="Unsupervised feature learning with K-means and single-link grouping.",
    )
