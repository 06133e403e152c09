"""A stack for images in which faces are rare. docs/results.md has its scores.

    python experiments/rare_faces.py SOURCE... --out RUN [--seed N] [--patches FILE.npz]

A rare pattern gets a cell only if a cell starts near it, so there are many more cells, with about
20 crops each. That cell must then find the pattern's other crops among a million, so the rest
serves to make two faces alike: few, smooth first-layer filters on close patches, a low power, and
few, lightly whitened components. Groups are small, so one grows from every cell, and all are kept
at every size from 3 to 6.
"""

import jfeat

import faces

CONFIG = (
    jfeat.Config(mirror=True)
    .with_layer(0, size=12, stride=5, components=110, whiten_eps=0.005, cells=1600, iterations=15)
    .with_layer(
        1,
        size=5,
        crops=1_310_720,
        cells=65_536,
        power=0.125,
        norm_eps=1e-6,
        components=256,
        whiten_eps=5.0,
        iterations=5,
        groups="all",
        seeds=None,
        selection="nested",
        max_members=6,
    )
)

if __name__ == "__main__":
    faces.run(CONFIG, __doc__)
