"""Commands that put a finished network's cells to work."""

from typing import Any

from tyro.conf import Positional

from jfeat.cli.common import Sources, say
from jfeat.errors import require
from jfeat.program import program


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
        say(f"{probe.summary(result)}\nWrote {probe.path_of(run, name)}")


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

        say(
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
    min_score: float = 0.01,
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
        say(detect_to_file(run, sources, probe, out, layer=layer, folder=pictures, **options))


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
        say(f"{classifiers.summary(result)}\nWrote {out or path_of(run, name, '.json')}")
