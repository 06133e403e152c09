"""Commands that learn a network, and show what it saw and learned."""

import shlex
from typing import Annotated

import tyro
from tyro.conf import Positional

from jfeat.cli.common import Settings, SettingsFile, Sources, say
from jfeat.config import Config
from jfeat.program import program


def demo(out: str = "runs/demo") -> None:
    """Run the whole stack, offline, on pictures that ship with scikit-image.

    Args:
        out: The run folder.
    """
    with program():
        from jfeat.report.demo import run_demo

        say(run_demo(out))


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
        say(text)
        if refusal:
            raise refusal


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
        say(f"The model is in {out}. To look at its cells: jfeat report {shlex.quote(out)}")


def report(run: Positional[str], sources: list[str] | None = None, crops: int = 131_072) -> None:
    """Write RUN/report.html: filters, groups, training curves, probes, and what each cell likes.

    Args:
        run: A finished run.
        sources: Unlabelled images to search for top stimuli; by default, those it learned from.
        crops: How many crops of them to search.
    """
    with program():
        from jfeat.report.page import write_report

        say(f"Wrote {write_report(run, sources, crops=crops, progress=True)}")
