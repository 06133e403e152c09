"""A stack whose best complex cell suits `jfeat detect`. docs/results.md has its scores.

    python experiments/detector.py SOURCE... --out RUN [--seed N] [--patches FILE.npz]

A detector meets thousands of windows for each face, so its worst false hits decide its score.
Those are strong, round edges such as wheels, which the low power and the whitening are meant to
quieten. Nested groups let the probe choose one that ends before such a cell joins.
"""

import jfeat

import faces

CONFIG = jfeat.Config().with_layer(
    1,
    power=0.125,
    norm_eps=1e-6,
    whiten_eps=0.5,
    cells=2048,
    iterations=10,
    groups="all",
    selection="nested",
    max_members=10,
)

if __name__ == "__main__":
    faces.run(CONFIG, __doc__)
