"""Commands about many runs or many devices."""

from typing import Literal

from tyro.conf import Positional

from jfeat.cli.common import Settings, SettingsFile, say
from jfeat.config import Config
from jfeat.errors import require
from jfeat.program import program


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
            return say("\n".join(point.name for point in points))
        if runs := sweep.run(points, out, patches=patches, mesh=mesh, part=own):
            say(comparison.Comparison(runs))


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
        say(found)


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
        say(ranking.describe(found, alone[0], rates))
