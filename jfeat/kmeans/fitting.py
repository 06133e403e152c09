"""Lloyd's algorithm, with bounds that spare most rows most of each pass.

A pass is `prepare`, then `visit` for each batch of rows, then `advance`. `lloyd` runs those on one
batch, and `jfeat.clustering` on as many as there are.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jfeat.arrays import (
    LARGEST,
    any_sharding,
    axis_size,
    gather,
    loop,
    map_tiles,
    pmax,
    psum,
    same_key,
    take,
)
from jfeat.devices import cache_rows
from jfeat.errors import require
from jfeat.kernels import Kernel, Precision
from jfeat.kmeans import assignment, leading, operands, search, sums, updating
from jfeat.kmeans.bounds import Bounds, Drift, drift_between, loosen, still, unknown
from jfeat.kmeans.leading import Frame
from jfeat.kmeans.objectives import Objective, canonical, check_shapes
from jfeat.kmeans.operands import Dictionary, Rows
from jfeat.kmeans.plan import Plan, make_plan, with_stand_ins
from jfeat.kmeans.sums import Statistics
from jfeat.kmeans.updating import Info

CANCELLED = 256  # a cell is added up afresh once its mass or loss has fallen by this factor


class State(NamedTuple):
    """One model shard's part of a fit, between passes."""

    centroids: Array  # [k, d], canonical
    frame: Frame  # fixed, so that rows are quantized only once
    drift: Drift
    kept: Statistics | None  # of the rows under their last labels, if sums can be kept at all
    stale: Array  # [k] bool: cells whose rows must all be added again
    peaks: Array  # [2, k]: each cell's largest mass and loss since it was stale


class Tally(NamedTuple):
    """What a pass has found so far. Tallies merge by adding."""

    change: Statistics  # to those that were kept
    searched: Array  # [rungs] float32: the rows that went through each of `plan.rungs`


def begin(plan: Plan, centroids: Array, frame: Frame) -> State:
    """From canonical centroids. Under gain-shape a row's term changes with its centroid."""
    k, d = centroids.shape
    kept = sums.empty(k, d) if plan.skips and plan.objective != "gain-shape" else None
    drift = still(plan, k * axis_size(plan.model_axis))
    stale, peaks = jnp.ones(k, bool), jnp.zeros((2, k), jnp.float32)
    return State(centroids, frame, drift, kept, stale, peaks)


def no_tally(plan: Plan, k: int, d: int) -> Tally:
    return Tally(sums.empty(k, d), jnp.zeros(len(plan.rungs), jnp.float32))


def prepare(plan: Plan, state: State) -> Dictionary:
    return operands.prepare(plan, state.centroids, state.frame, state.drift.movers)


def visit(
    plan: Plan, state: State, book: Dictionary, rows: Rows, bounds: Bounds, tally: Tally
) -> tuple[Bounds, Tally]:
    """Bring a batch's labels up to date, and tally the rows whose terms have changed."""
    before = bounds.labels[0]
    if plan.skips:
        bounds, glancing = loosen(plan, bounds, state.drift, rows.weights, rows.gain)
    else:
        bounds, glancing = unknown(plan, rows.weights), None
    with jax.named_scope("kmeans.search"):
        bounds, searched = search.search(plan, book, rows, bounds, glancing)
    labels = bounds.labels[:1]
    wanted = jnp.ones_like(labels, bool)
    if state.kept is not None:
        stale = state.stale if plan.model_axis is None else gather(state.stale, plan.model_axis)
        labels, changed = jnp.stack([labels[0], before]), labels[0] != before
        stale = take(stale, labels)
        wanted = jnp.stack([changed | stale[0], changed & ~stale[1]])
    with jax.named_scope("kmeans.add"):
        change = sums.add(plan, tally.change, book, rows, labels, wanted)
    return bounds, Tally(change, tally.searched + searched)


def _sizes(total: Statistics) -> Array:
    return jnp.stack([total.mass, total.loss])


def _totals(kept: Statistics | None, change: Statistics) -> Statistics:
    if kept is None:
        return change
    total = sums.merge(kept, change)
    return sums.cleared(total, total.counts == 0)


def advance(
    plan: Plan,
    key: Array | None,
    state: State,
    change: Statistics,
    damping: Array | float,
    orient: bool,
) -> tuple[State, Info, Array]:
    """End a pass. Also says whether it counts as an iteration.

    It does not if a heavy or far row has left a cell, and its rounding errors behind. Nothing
    moves then, and the next pass only adds that cell up again. Without a key, empty cells stay.
    """
    old, objective, axis = state.centroids, plan.objective, plan.model_axis
    change, handicap = psum(change, plan.data_axis), operands.handicap_of(plan, old)
    total, peaks, counts = _totals(state.kept, change), state.peaks, jnp.bool_(True)
    if state.kept is not None:
        peaks = jnp.where(total.counts[None] == 0, 0, jnp.maximum(peaks, _sizes(total)))
        counts = ~(pmax(jnp.max(peaks - CANCELLED * _sizes(total)), axis) > 0)  # NaN counts

    def in_tile(cells: tuple) -> tuple[Array, Statistics | None, Array | None]:
        old, kept, change, damping, peaks, handicap = cells
        total = _totals(kept, change)
        whole = sums.uncentred(total, old, objective)
        new, _ = updating.move(old, whole, objective=objective, damping=damping, orient=orient)
        if kept is None:
            return new, None, None
        new = jnp.where(counts, new, old)
        total = sums.rebased(total, new - old, objective)
        stale = jnp.any(CANCELLED * _sizes(total) < peaks.T, axis=0) | (handicap > 0)
        return new, sums.cleared(total, stale), stale

    cells = old, state.kept, change, damping + jnp.zeros_like(handicap), peaks.T, handicap
    new, kept, stale = map_tiles(in_tile, cells, cache_rows(old.shape[1]))
    new, info = updating.reseed(key, new, total, objective=objective, model_axis=axis, k=plan.k)
    new = new if key is None else jnp.where(counts, new, old)
    state = state._replace(centroids=new)
    if plan.skips:
        drift = drift_between(plan, old, new, handicap, total.counts, total.loss)
        state = state._replace(drift=drift)
    if stale is not None:
        state = state._replace(kept=kept, stale=stale, peaks=jnp.where(stale[None], 0, peaks))
    return state, info, counts


def iterate(
    plan: Plan,
    key: Array,
    centroids: Array,
    x: Array,
    weights: Array,
    iterations: int,
    damping: Array | float = 0.0,
    orient: bool = False,
    frame: Frame | None = None,
) -> tuple[Array, Info, Array]:
    """`lloyd` by a given plan. Also returns `Tally.searched` for each iteration."""
    centroids, key = canonical(centroids, plan.objective), same_key(key, plan.data_axis)
    frame = frame or Frame(assignment.origin_of(x, plan.objective, plan.data_axis))
    state, rows = begin(plan, centroids, frame), operands.prepare_rows(plan, frame, x, weights)

    def one_pass(carry: tuple) -> tuple:
        number, state, bounds, history = carry
        tally = no_tally(plan, *centroids.shape)
        bounds, tally = visit(plan, state, prepare(plan, state), rows, bounds, tally)
        own_key = jax.random.fold_in(key, number)
        state, info, counts = advance(plan, own_key, state, tally.change, damping, orient)
        news = info, psum(tally.searched, plan.data_axis)
        history = jax.tree.map(lambda a, b: a.at[number].set(b), history, news)
        return number + counts, state, bounds, history

    zeros = functools.partial(jnp.zeros, dtype=jnp.int32)
    info = Info(
        zeros(iterations, dtype=jnp.float32), zeros((iterations, plan.k)), zeros(iterations)
    )
    history = info, zeros((iterations, len(plan.rungs)), dtype=jnp.float32)
    _, state, _, history = loop(
        lambda carry: carry[0] < iterations,
        one_pass,
        (jnp.int32(0), state, unknown(plan, weights), history),
    )
    return state.centroids, *history


@any_sharding
@functools.partial(
    jax.jit,
    static_argnames="objective iterations orient precision kernel data_axis model_axis".split(),
)
def lloyd(
    key: Array,
    centroids: Array,
    x: Array,
    *,
    objective: Objective,
    iterations: int,
    weights: Array | None = None,
    damping: Array | float = 0.0,
    orient: bool = False,
    precision: Precision | None = None,
    kernel: Kernel | None = None,
    data_axis: str | None = None,
    model_axis: str | None = None,
) -> tuple[Array, Info]:
    """A whole fit of `centroids` [k, d] to rows [n, d]. Each field of `Info` gains a first axis,
    over the iterations. The options are those of `step` and `jfeat.fit_kmeans`.

    >>> x = jnp.array([[0.0], [1.0], [2.0], [10.0], [11.0]])
    >>> centroids, info = lloyd(jax.random.key(0), x[:2], x, objective="euclidean", iterations=3)
    >>> centroids.tolist(), info.counts.tolist()
    ([[1.0], [10.5]], [[1, 4], [3, 2], [3, 2]])
    """
    check_shapes(centroids, x)
    require(len(x), f"there are no rows to fit: the array is {x.shape}")
    require(iterations >= 1, f"iterations is {iterations}; choose 1 or more")
    n, d = len(x) * axis_size(data_axis), x.shape[1]
    plan = make_plan(
        *(objective, n, len(centroids) * axis_size(model_axis), d),
        passes=iterations,
        precision=precision,
        kernel=kernel,
        shards=axis_size(model_axis),
        data_axis=data_axis,
        model_axis=model_axis,
    )
    weights = updating.weights_of(x, weights)

    def fit(plan: Plan, frame: Frame | None) -> tuple[Array, Info]:
        return iterate(plan, key, centroids, x, weights, iterations, damping, orient, frame)[:2]

    if not (narrow := with_stand_ins(plan, n, d)):
        return fit(plan, None)
    sample = assignment.evenly(x, leading.sample_size(plan.k, d), objective, data_axis)
    sample = jnp.where(jnp.abs(sample) <= LARGEST, sample, 0)  # rows of weight 0 may hold anything
    frame, pays = leading.find(jnp, sample, plan.k, narrow.width, plan.shortlist)
    return lax.cond(pays, lambda: fit(narrow, frame), lambda: fit(plan, None))
