"""Whole K-means fits: the host loop around the compiled passes."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, get_args

import jax
import numpy as np
from jax import Array

from jfeat import kernels, kmeans
from jfeat.arrays import ceil_div
from jfeat.errors import require
from jfeat.kmeans import Info, Objective, Statistics, learning, matching
from jfeat.training import mesh as meshes
from jfeat.training.adding import Adder
from jfeat.training.ledger import Ledger
from jfeat.training.mesh import DATA, MeshLike
from jfeat.training.monitor import Monitor, Tick
from jfeat.training.passes import Passes, passes_for
from jfeat.training.rows import LARGEST, HostRows, Indexed, Rows, rows_of
from jfeat.training.screening import Screen

Init = Literal["kmeans++", "rows", "gaussian"]


class Fit(NamedTuple):
    centroids: Array  # [k, d] float32; float64 on the host if float32 could not hold them
    objective: np.ndarray  # [iterations]: the mean left unexplained, before each update
    search: tuple[str, ...]  # how each iteration searched, such as "int8" or "shortlist"


class Iteration(NamedTuple):
    centroids: Array  # after the update
    info: Info  # on the host
    search: str


@dataclasses.dataclass(frozen=True)
class Learner:
    """How to iterate; `fit_kmeans` describes the fields."""

    objective: Objective
    precision: kernels.Precision | None = None
    kernel: kernels.Kernel | None = None
    damping: float = 0.0
    orient: bool = False
    batch_size: int | None = None


def host_rng(key: Array, *stream: int) -> np.random.Generator:
    return np.random.default_rng([*np.asarray(jax.random.key_data(key)).tolist(), *stream])


@functools.cache
def _key_shape() -> tuple[int, ...]:
    return jax.eval_shape(lambda: jax.random.key_data(jax.random.key(0))).shape


def _draw_key(rng: np.random.Generator) -> np.ndarray:
    """A raw key made on the host, which every process can pass to a compiled function."""
    return rng.integers(2**32, size=_key_shape(), dtype=np.uint32)


def seed(key: Array, rows: Rows, k: int, objective: Objective, init: Init) -> Any:
    """Starting centroids. Starts from rows look at a sample, so they cost little of a pass."""
    require(init in get_args(Init), f"init is {init!r}; give an array or one of {get_args(Init)}")
    if init == "gaussian":
        return kmeans.init(key, k, rows.d)
    rng = host_rng(key, 0)
    count = k + k // 8 + 1024 if init == "rows" else max(min(8 * k, 2**28 // rows.d), 2 * k, 2**14)
    x, weights = rows.sample(rng, count, seeds=True)
    if not np.isfinite(x).all():
        raise rows.complain()
    if objective != "euclidean":
        weights = weights * x.any(axis=1)
        require(weights.any(), f"the rows are all zero, and {objective} K-means needs directions")
    if len(x) < k:
        x, weights = np.resize(x, (k, rows.d)), np.resize(weights, k)
    if init == "rows":
        order = np.argsort(
            rng.exponential(size=len(x)) / np.maximum(weights, 1e-300, dtype=np.float64)
        )
        return x[np.resize(order[: np.count_nonzero(weights)], k)]
    # Rounds are bound by memory: allow as many as cost about two iterations, or a moment.
    rounds = int(np.clip(max(rows.n * k // (500 * len(x)), 2**27 // x.size), 8, k + 8))
    return kmeans.plus_plus(key, x, k, objective=objective, weights=weights, rounds=rounds)


_move = jax.jit(learning.move, static_argnames=("objective", "orient"))
_reseed = jax.jit(learning.reseed, static_argnames="objective")
_canonical = jax.jit(matching.canonical, static_argnames="objective")


def _mini_batches(
    passes: Passes,
    rows: Indexed,
    centroids: Array,
    prepare: Callable[[Array], matching.Dictionary],
    how: Learner,
    rng: np.random.Generator,
    tick: Tick,
) -> tuple[Array, Statistics]:
    """Move the centroids after each random batch, to the mean of their rows in this pass."""
    assert how.batch_size
    shards, total = rows.mesh.shape[DATA], None
    steps = ceil_div(rows.n, how.batch_size)
    size = ceil_div(ceil_div(rows.n, steps), shards)
    behind: Any = np.full(len(centroids), how.damping, np.float32)
    for at in np.array_split(rng.permutation(rows.n), steps):
        at.sort()
        x, weights = meshes.deal(rows.mesh, (rows.take(at), rows.weigh(at)), size)
        found = passes.find(prepare(centroids), x)
        part = passes.close(
            passes.add(passes.start(), centroids, x, weights, found, False), centroids, False
        )
        centroids, behind = _move(
            centroids, part, objective=how.objective, damping=behind, orient=False
        )
        total = part if total is None else passes.merge(total, part)
        tick()
    assert total is not None
    return centroids, total


def iterate(
    key: Array, rows: Rows, centroids: Any, how: Learner, iterations: range, tick: Tick
) -> Iterator[Iteration]:
    """Run the numbered iterations, from canonical centroids.

    An iteration that searches anew depends only on the key, its number and the centroids, so a
    fit that starts again from one gives the same bits.
    """
    k, objective = len(centroids), how.objective
    passes = passes_for(rows.mesh, objective, k, rows.d)
    prune = how.batch_size is None
    adder = Ledger(passes, rows) if prune and Ledger.suits(rows, objective) else Adder(passes, rows)
    skip = isinstance(adder, Ledger)
    screen = Screen(
        passes, rows, host_rng(key, 1), how.precision, how.kernel, prune=prune, skip=skip
    )
    centroids = meshes.replicate(rows.mesh, centroids)
    stream = int(host_rng(key, 2).integers(2**63))
    for number in iterations:
        rng = np.random.default_rng([stream, number])
        choice = screen.choose(centroids)
        if how.batch_size is None:
            total = adder.statistics(centroids, choice, tick)
            centroids, _ = _move(
                centroids, total, objective=objective, damping=how.damping, orient=how.orient
            )
        else:
            assert isinstance(rows, Indexed) and choice.prepare
            centroids, total = _mini_batches(
                passes, rows, centroids, choice.prepare, how, rng, tick
            )
        tallies = jax.device_get(total._replace(sums=None))  # type: ignore[arg-type]
        info = Info(learning.mean_loss(tallies), tallies.counts, 0)  # type: ignore[arg-type]
        if not math.isfinite(info.objective):
            raise rows.complain()
        if not tallies.counts.all():  # most fits never need this compiled
            centroids, info = _reseed(_draw_key(rng), centroids, total, objective=objective)
            if info.reseeded:
                screen.forget()
        name = choice.name
        del total, choice
        yield Iteration(centroids, jax.device_get(info), name)


def _frame(key: Array, rows: Indexed, objective: Objective) -> None:
    """Check the rows' scale, and move a far Euclidean origin before rows become float32."""
    x, _ = rows.sample(host_rng(key, 3), 256)
    peak = np.abs(x).max()
    if not peak <= LARGEST:
        raise rows.complain()
    require(
        objective == "spherical" or not 0 < peak < 1 / LARGEST,
        f"the largest value is about {peak:.0e}, too small to square in float32; scale the rows up",
    )
    if objective == "euclidean" and isinstance(rows, HostRows) and rows.outgrows_float32:
        middle = np.median(x.astype(np.float64), axis=0)
        if np.abs(middle).max() > 2**8 * np.median(np.abs(x - middle).max(axis=1)):
            rows.shift = middle


def fit_rows(
    key: Array,
    rows: Indexed,
    k: int,
    how: Learner,
    iterations: int,
    init: Any,
    tolerance: float,
    monitor: Monitor,
) -> Fit:
    """`fit_kmeans`, once its arguments are gathered."""
    matching.check_objective(how.objective)
    require(1 <= k <= rows.n, f"k is {k} but there are {rows.n} rows; choose k from 1 to {rows.n}")
    require(iterations >= 1, f"iterations is {iterations}; choose 1 or more")
    require(tolerance >= 0 and how.damping >= 0, "tolerance and damping cannot be negative")
    require(how.batch_size is None or how.batch_size > 0, "batch_size must be positive, or None")
    _frame(key, rows, how.objective)
    centroids: Any
    if isinstance(init, str):
        centroids = seed(key, rows, k, how.objective, init)  # type: ignore[arg-type]
    else:
        centroids = init if hasattr(init, "shape") else np.asarray(init)
        require(
            centroids.shape == (k, rows.d),
            f"init has shape {centroids.shape}; give [{k}, {rows.d}]",
        )
        require(abs(centroids).max() <= LARGEST, "init holds NaN or huge values; remove those")
        centroids = (
            centroids if rows.shift is None else np.asarray(centroids) - rows.shift
        ).astype(np.float32)

    centroids = _canonical(centroids, how.objective)
    history: list[float] = []
    searches = []
    pieces = ceil_div(rows.n, how.batch_size) if how.batch_size else rows.batches
    with monitor.stage("K-means", iterations * pieces) as tick:
        for last in iterate(key, rows, centroids, how, range(iterations), tick):
            history.append(float(last.info.objective))
            searches.append(last.search)
            stalled = len(history) > 1 and history[-2] - history[-1] <= tolerance * history[-2]
            if tolerance and stalled and not last.info.reseeded:
                break
    used = np.count_nonzero(last.info.counts)
    if used < k and not last.info.reseeded:
        warnings.warn(f"only {used} distinct clusters exist, and k is {k}", stacklevel=3)
    centroids = last.centroids if rows.shift is None else np.asarray(last.centroids) + rows.shift
    return Fit(centroids, np.array(history), tuple(searches))


def fit_kmeans(
    key: Array,
    x: Any,
    k: int,
    *,
    objective: Objective,
    iterations: int = 10,
    init: Init | Any = "kmeans++",
    weights: Any = None,
    tolerance: float = 0.0,
    batch_size: int | None = None,
    damping: float = 0.0,
    precision: kernels.Precision | None = None,
    kernel: kernels.Kernel | None = None,
    mesh: MeshLike = None,
    progress: bool = False,
) -> Fit:
    """Fit `k` centroids to rows. Labels come from `kmeans.assign`.

    Args:
        key: The same key gives the same result.
        x: [n, d] floats or integers: a NumPy array or memmap, a JAX array (sharded or not), the
            path of an `.npy` file, or a list of arrays or paths.
        k: How many centroids.
        objective: "gain-shape", "spherical" or "euclidean".
        iterations: Passes over all rows.
        init: "kmeans++", "rows", "gaussian", or centroids [k, d].
        weights: [n], not negative. A row of weight 2 counts as two rows.
        tolerance: Stop once a pass lowers the objective by less than this share of it.
        batch_size: Update after each random batch of this many rows, not once a pass.
        damping: The weight of the old centroid in each update, in rows of the largest weight.
        precision: Of the search. By default, the cheapest that an audit finds good enough.
        kernel: "portable", "hopper" or "tpu". By default, the fastest known to work here.
        mesh: See `make_mesh`.
        progress: Whether to show a progress bar.
    """
    rows = rows_of(x, weights, meshes.make_mesh(mesh))
    how = Learner(objective, precision, kernel, damping, batch_size=batch_size)
    return fit_rows(key, rows, k, how, iterations, init, tolerance, Monitor(progress))
