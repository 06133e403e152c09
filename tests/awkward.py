"""Rows on which a cheap search goes wrong unless it knows when to doubt itself."""

import numpy as np

KINDS = [
    "plain",
    "outliers",
    "offset",
    "heavy tails",
    "mixed scales",
    "missing values",
    "duplicates",
    "cities",
    "quiet columns",
    "overlapping",
    "nested",
    "tight",
]


def rows(kind, n, d, seed=0):
    rng = np.random.default_rng(seed)
    x, some = rng.normal(size=(n, d)), rng.permutation(n)[: max(n // 200, 8)]

    def centres(count):
        return rng.normal(size=(count, d))[rng.integers(count, size=n)]

    if kind == "outliers":
        x[some] += 10_000
    elif kind == "rare far rows":
        x[some[: n // 2000]] = 2000 + 100 * x[some[: n // 2000]]
    elif kind == "offset":
        x += 300 * rng.normal(size=d)
    elif kind == "heavy tails":
        x = np.exp(3 * x)
    elif kind == "mixed scales":
        x *= 10.0 ** rng.uniform(-3, 3, d)
    elif kind == "missing values":
        x[rng.random(n) < 0.2, 0] = -9999
    elif kind == "duplicates":
        x = np.round(2 * x)[rng.integers(n // 8, size=n)]
    elif kind == "cities":
        x = 60 * centres(5) + 0.02 * x
    elif kind == "quiet columns":
        x[:, d // 6 :] *= 0.01
        x[some[:60], d // 6 :] *= 3000
    elif kind == "overlapping":
        x += 0.7 * centres(n // 40)
    elif kind == "nested":
        fine = rng.normal(size=(10, d))[np.arange(150) % 10] + 0.6 * rng.normal(size=(150, d))
        x += fine[rng.integers(150, size=n)]
    elif kind == "tight":
        x = centres(n // 40) + 0.1 * x
    else:
        assert kind == "plain"
    return x.astype(np.float32)


def start(x, k, seed=0):
    """Distinct rows, a few of them from among those furthest out."""
    rng, x = np.random.default_rng(seed), np.unique(x, axis=0)
    order = np.argsort(-np.square(x - np.median(x, axis=0)).sum(1))
    chosen = np.concatenate([order[: k // 32], rng.permutation(order[k // 32 :])])[:k]
    return x[rng.permutation(chosen)]
