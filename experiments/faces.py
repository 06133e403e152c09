"""The two-layer stack with jfeat's defaults, probed for faces. docs/results.md has its scores.

python experiments/faces.py SOURCE... --out RUN [--seed N] [--patches FILE.npz]
"""

import functools

import tyro

import jfeat
from jfeat.cli import Settings, Sources
from jfeat.program import program
from jfeat.report import probe, probe_set


def main(
    sources: Sources,
    out: str,
    patches: str | None = None,
    mesh: str | None = None,
    config: Settings = jfeat.Config(),
) -> None:
    labelled = probe_set.load(patches) if patches else None  # a bad file fails before training
    network = jfeat.train(sources, config, out=out, mesh=mesh)
    if labelled:
        result = probe.probe(network, labelled, mesh=mesh, progress=True)
        probe.save(out, "faces", result)
        print(probe.summary(result))


def run(defaults: jfeat.Config, description: str | None) -> None:
    """This experiment's command line, with other default settings."""
    with program():
        tyro.cli(functools.partial(main, config=defaults), description=description)


if __name__ == "__main__":
    run(jfeat.Config(), __doc__)
