"""Whole K-means fits: checking what was given, a start, and passes until it is time to stop."""

import warnings
from typing import Any, Literal, NamedTuple, get_args

import jax
import numpy as np
from jax import Array

from jfeat import kernels, kmeans
from jfeat.arrays import LARGEST, ceil_div
from jfeat.clustering.passes import Learner, Passes, host_rng
from jfeat.data.rows import HostRows, Indexed, Rows, rows_of
from jfeat.errors import require
from jfeat.kmeans import Objective, objectives
from jfeat.kmeans.assignment import offset_of
from jfeat.monitor import Monitor
from jfeat.parallel import mesh as meshes
from jfeat.parallel.mesh import MeshLike

Init = Literal["kmeans++", "rows", "gaussian"]


class Fit(NamedTuple):
    centroids: Array  # [k, d] float32; float64 on the host if float32 could not hold them
    objective: np.ndarray  # [iterations]: the mean left unexplained, before each update
    search: tuple[str, ...]  # the dearest search that half the rows needed in each iteration


_canonical = jax.jit(objectives.canonical, static_argnames="objective")


def seed(key: Array, rows: Rows, k: int, objective: Objective, init: Init) -> Any:
    """Canonical centroids. Starts from rows look at a sample, so they cost little of a pass."""
    require(init in get_args(Init), f"init is {init!r}; give an array or one of {get_args(Init)}")
    if init == "gaussian":
        return kmeans.init(key, k, rows.d)
    count = k + k // 8 + 1024 if init == "rows" else max(min(8 * k, 2**28 // rows.d), 2 * k, 2**14)
    x, weights = rows.sample(host_rng(key, 0), count)
    if not np.isfinite(x).all():
        raise rows.complain()
    if objective != "euclidean":
        weights = weights * x.any(axis=1)
        require(weights.any(), f"the rows are all zero, and {objective} K-means needs directions")
    if len(x) < k:
        x, weights = np.resize(x, (k, rows.d)), np.resize(weights, k)
    if init == "rows":
        return kmeans.from_rows(key, x, k, objective=objective, weights=weights)
    # Rounds are bound by memory: allow as many as cost about two iterations, or a moment.
    rounds = int(np.clip(max(rows.n * k // (500 * len(x)), 2**27 // x.size), 8, k + 8))
    return kmeans.plus_plus(key, x, k, objective=objective, weights=weights, rounds=rounds)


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
        rows.shift = offset_of(x.astype(np.float64))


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
    objectives.check_objective(how.objective)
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

    passes = Passes(key, rows, centroids, how, iterations)
    history: list[float] = []
    searches = []
    pieces = ceil_div(rows.n, how.batch_size) if how.batch_size else rows.batches
    with monitor.stage("K-means", iterations * pieces) as tick:
        for last in passes.run(range(iterations), tick):
            history.append(float(last.info.objective))
            searches.append(last.search)
            stalled = len(history) > 1 and history[-2] - history[-1] <= tolerance * history[-2]
            if tolerance and stalled and not last.info.reseeded:
                break
    used = np.count_nonzero(last.info.counts)
    if used < k and not last.info.reseeded:
        warnings.warn(f"only {used} distinct clusters exist, and k is {k}", stacklevel=3)
    centroids = (
        passes.centroids if rows.shift is None else np.asarray(passes.centroids) + rows.shift
    )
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
        precision: Search every row in every pass, starting at this precision.
        kernel: "portable", "hopper" or "tpu". By default, the fastest known to work here.
        mesh: See `make_mesh`.
        progress: Whether to show a progress bar.
    """
    rows = rows_of(x, weights, meshes.make_mesh(mesh))
    how = Learner(objective, precision, kernel, damping, batch_size=batch_size)
    return fit_rows(key, rows, k, how, iterations, init, tolerance, Monitor(progress))
