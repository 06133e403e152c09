"""A stack for images in which faces are rare. docs/results.md has its scores.

    python experiments/rare_faces.py SOURCE... --out RUN [--seed N] [--patches FILE.npz]

A rare pattern gets a cell only if a cell starts near it, so there are many more cells, with about
20 crops each. Fewer, less whitened components keep such small means from being mostly noise.
Its groups are small, so one grows from every cell, and all are kept at every size from 3 to 6.
"""

import jfeat

import faces

CONFIG = jfeat.Config(mirror=True).with_layer(
    1,
    crops=1_310_720,
    cells=65_536,
    components=256,
    whiten_eps=3.0,
    iterations=10,
    groups="all",
    seeds=None,
    selection="nested",
    max_members=6,
)

if __name__ == "__main__":
    faces.run(CONFIG, __doc__)
