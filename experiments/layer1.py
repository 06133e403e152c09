"""Figures 3a and 3b: the paper's first layer, 6,400 filters of 8 x 8 pixels in 128 groups.

python experiments/layer1.py SOURCE... --out RUN        # writes filters.png and groups.png
"""

import numpy as np
import tyro

import jfeat
from jfeat.cli import Settings, Sources
from jfeat.program import program
from jfeat.report import pictures

CONFIG = jfeat.Config(layers=(jfeat.LayerConfig(),))


def main(sources: Sources, out: str, mesh: str | None = None, config: Settings = CONFIG) -> None:
    network = jfeat.train(sources, config, out=out, mesh=mesh)
    pictures.save(pictures.filters(network), f"{out}/filters.png")
    pictures.save(pictures.groups(network), f"{out}/groups.png")
    sizes = np.asarray(jfeat.group_sizes(network, "complex1"))
    print(
        f"Groups have {sizes.min()} to {sizes.max()} members, "
        f"with a median of {np.median(sizes):g}."
    )


if __name__ == "__main__":
    with program():
        tyro.cli(main)
