"""Per-label sums that give the same bits on every run."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

RUN = 8  # rows that one thread adds

Terms = Callable[[Any], Sequence[Array]]


def add(totals: Sequence[Array], labels: Array, terms: Terms) -> list[Array]:
    """Add to each of `totals` [k, width] the rows of its term that have that label.

    `terms(at)` gives every term's rows `at`, so that no [n, width] array need be written.
    """
    return lax.platform_dependent(
        cpu=lambda: scattered(totals, labels, terms),
        default=lambda: by_sorting(totals, labels, terms),
    )


def scattered(totals: Sequence[Array], labels: Array, terms: Terms) -> list[Array]:
    """Add rows one after another, which is how a CPU scatters."""
    out = []
    for total, term in zip(totals, terms(slice(None)), strict=True):
        if len(total) <= len(labels):  # a fresh sum first, so that a large total absorbs nothing
            fresh = jax.ops.segment_sum(term, labels, len(total))
            out.append(total + lax.optimization_barrier(fresh))  # or XLA scatters into the total
        else:
            out.append(total.at[labels].add(term))
    return out


def by_sorting(totals: Sequence[Array], labels: Array, terms: Terms) -> list[Array]:
    """Sort rows by label and add each label's rows as a tree, without atomics."""
    n, k = len(labels), len(totals[0])
    ordered, order = lax.sort_key_val(labels, jnp.arange(n, dtype=jnp.int32))
    edges = jnp.searchsorted(ordered, jnp.arange(k + 1), method="scan_unrolled").astype(jnp.int32)

    def climb(level: _Level, rows: int) -> _Level:
        return _shorten(lambda at: [part[at] for part in level[0]], level[1], rows)

    level = _shorten(lambda at: terms(order[at]), jnp.diff(edges), min(n, n // RUN + k))
    rows = min(n, n // RUN**2 + k)
    sums, lengths = lax.while_loop(
        lambda level: level[1].max() > 1, lambda level: climb(level, rows), climb(level, rows)
    )
    at = jnp.cumsum(lengths) - 1
    return [
        t + jnp.where(lengths[:, None] > 0, s[at], 0) for t, s in zip(totals, sums, strict=True)
    ]


_Level = tuple[list[Array], Array]  # rows in label order, and how many each label has


def _shorten(read: Terms, lengths: Array, rows: int) -> _Level:
    """Replace each label's rows by the sums of runs of `RUN` of them."""
    runs = -(-lengths // RUN)
    ends, run_ends = jnp.cumsum(lengths), jnp.cumsum(runs)
    slots = jnp.arange(rows, dtype=jnp.int32)
    owner = jnp.cumsum(jnp.zeros_like(slots).at[run_ends[:-1]].add(1, mode="drop"))
    start = (ends - lengths - (run_ends - runs) * RUN)[owner] + slots * RUN
    start, left = lax.optimization_barrier((start, ends[owner] - start))
    steps = [
        [
            jnp.where((j < left)[:, None], term, 0)
            for term in read(jnp.where(j < left, start + j, 0))
        ]
        for j in range(RUN)
    ]
    return [functools.reduce(jnp.add, column) for column in zip(*steps, strict=True)], runs
