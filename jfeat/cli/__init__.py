"""The command line. Each command imports what it needs, so that --help answers at once."""

import argparse
import contextlib
import functools
import sys
from typing import Any

import tyro

from jfeat.cli.clusters import assign, kmeans
from jfeat.cli.common import Settings, Sources
from jfeat.cli.features import classify, detect, encode, probe
from jfeat.cli.learning import demo, inspect, report, train
from jfeat.cli.studies import compare, plan, sweep
from jfeat.errors import InputError

__all__ = ["Settings", "Sources", "main"]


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
    with contextlib.suppress(BrokenPipeError):  # as from `jfeat train --help | head`
        tyro.extras.subcommand_cli_from_dict(
            commands,
            prog="jfeat",
            description="Unsupervised feature learning with K-means and single-link grouping.",
        )
