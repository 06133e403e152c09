"""Whole K-means fits: checking what was given, a start, and passes until it is time to stop."""

import json
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jfeat import kernels, storage
from jfeat.arrays import LARGEST, ceil_div
from jfeat.clustering import folder as folders
from jfeat.clustering import restarts
from jfeat.clustering.folder import Attempt, FitFolder
from jfeat.clustering.passes import Passes, host_rng
from jfeat.clustering.starts import Init, canonical, seed
from jfeat.clustering.ways import Learner, way_for
from jfeat.data.matrices import ArrayFile, array_of
from jfeat.data.rows import HostRows, Indexed, Rows, rows_of
from jfeat.errors import require
from jfeat.kmeans import Objective, objectives
from jfeat.kmeans.assignment import offset_of
from jfeat.monitor import Monitor, Tick
from jfeat.parallel import mesh as meshes
from jfeat.parallel.mesh import MeshLike

CONVERGED = 1e-4  # the share of the objective that a pass gains, at most


class Fit(NamedTuple):
    centroids: Array  # [k, d] float32; float64 on the host if float32 could not hold them
    objective: np.ndarray  # [iterations]: the mean left unexplained, before each update
    search: tuple[str, ...]  # the dearest search that half the rows needed in each iteration

    @property
    def converged(self) -> bool:
        """Whether the last pass found the objective at most 0.01% lower than the one before."""
        return _stalled(self.objective, CONVERGED)


class Effort(NamedTuple):
    iterations: int = 10
    tolerance: float = 0.0
    restarts: int = 1


def _stalled(objective: Any, tolerance: float) -> bool:
    return len(objective) > 1 and bool(objective[-2] - objective[-1] <= tolerance * objective[-2])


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


def _check(key: Array, rows: Rows, k: int, how: Learner, effort: Effort) -> None:
    is_key = getattr(key, "shape", None) == (2,) or "key" in str(getattr(key, "dtype", ""))
    require(is_key, f"the key is {key!r:.40}; give jax.random.key(seed)")
    objectives.check_objective(how.objective)
    counts = {"k": k, "batch_size": how.batch_size, **effort._asdict(), "tolerance": None}
    for name, count in counts.items():
        whole = count is None or (isinstance(count, int | np.integer) and count >= 1)
        require(whole, f"{name} is {count}; choose a whole number, 1 or more")
    require(k <= rows.n, f"k is {k} but there are {rows.n} rows; choose k from 1 to {rows.n}")
    for name, share in (("tolerance", effort.tolerance), ("damping", how.damping)):
        require(0 <= share <= LARGEST, f"{name} is {share}; choose a finite number, 0 or more")
    platform = rows.mesh.local_devices[0].platform
    require(
        {"hopper": "gpu", "tpu": "tpu"}.get(how.kernel or "", platform) == platform,
        f"the {how.kernel} kernel cannot run on a {platform.upper()}; choose portable",
    )


def _given(init: Any, rows: Indexed, k: int, objective: Objective) -> Array:
    """Centroids that the user chose, made canonical."""
    centroids: Any = init if isinstance(init, Array) else array_of(init)
    require(
        centroids.shape == (k, rows.d), f"init has shape {centroids.shape}; give [{k}, {rows.d}]"
    )
    require(abs(centroids).max() <= LARGEST, "init holds NaN or huge values; remove those")
    centroids = centroids if rows.shift is None else np.asarray(centroids) - rows.shift
    return canonical(centroids.astype(np.float32), objective)


def _record(
    key: Array, rows: Indexed, k: int, how: Learner, effort: Effort, init: Any
) -> list[Any]:
    """The settings and inputs of a fit, as JSON. A sample of the rows stands for them."""
    named = init if isinstance(init, str) else f"centroids {folders.checksum(init):08x}"
    settings = {"k": k, **vars(how), **effort._asdict(), "init": named}
    settings["key"] = jax.random.key_data(key).tolist()
    sample = rows.sample(np.random.default_rng(0), 1024)[0]
    inputs = {"rows": rows.n, "columns": rows.d, "files": getattr(rows, "names", [])}
    inputs["checksum"] = folders.checksum(rows.n, sample, rows.weights)
    return json.loads(json.dumps([settings, inputs], default=np.generic.item))


def _improve(passes: Passes, so_far: Attempt, effort: Effort, tick: Tick) -> Iterator[None]:
    """Add to an attempt's history, and yield after each pass that may have another behind it."""
    for last in passes.run(range(len(so_far.objective), effort.iterations), tick):
        so_far.objective.append(float(last.info.objective))
        so_far.search.append(last.search)
        done = effort.tolerance and _stalled(so_far.objective, effort.tolerance)
        if (done and not last.info.reseeded) or len(so_far.objective) == effort.iterations:
            used, k = np.count_nonzero(last.info.counts), passes.plan.k
            if used < k and not last.info.reseeded:
                warnings.warn(f"only {used} distinct clusters exist, and k is {k}", stacklevel=4)
            return
        yield


def fit_rows(
    key: Array,
    rows: Indexed,
    k: int,
    how: Learner,
    effort: Effort,
    init: Any,
    monitor: Monitor,
    folder: FitFolder | None = None,
) -> Fit:
    """`fit_kmeans`, once its arguments are gathered."""
    _check(key, rows, k, how, effort)
    _frame(key, rows, how.objective)
    if not isinstance(init, str):
        require(effort.restarts == 1, "restarts from given centroids would be alike; drop one")
        init = _given(init, rows, k, how.objective)
    first, attempts = (
        folder.resume(*_record(key, rows, k, how, effort, init)) if folder else (0, [])
    )
    way = way_for(rows, k, how, effort.iterations)
    numbers = range(first, effort.restarts)
    keys = [jax.random.fold_in(key, start) if start else key for start in range(effort.restarts)]
    plain = not (folder or effort.tolerance or how.batch_size)
    if plain and len(keys) > 1 and restarts.is_small(rows, k, len(keys)):
        starts = [seed(own, rows, k, how.objective, init) for own in keys]
        first = int(restarts.winner(keys, starts, *rows.batch(0), how, effort.iterations))
        numbers = range(first, first + 1)
    best, resumed = attempts[:-1], attempts[-1:]
    pieces = ceil_div(rows.n, how.batch_size) if how.batch_size else rows.batches
    done = first * effort.iterations + sum(len(own.objective) for own in resumed)
    with monitor.stage(
        "K-means", effort.restarts * effort.iterations * pieces, done * pieces
    ) as tick:
        for start in numbers:
            own = keys[start]
            if resumed:
                now = resumed.pop()
            elif isinstance(init, str):
                now = Attempt(seed(own, rows, k, how.objective, init), [], [])  # type: ignore[arg-type]
            else:
                now = Attempt(init, [], [])
            passes = Passes(own, rows, now.centroids, how, effort.iterations, way)
            for _ in _improve(passes, now, effort, tick):
                if folder:
                    folder.note(start, lambda: [*best, now._replace(centroids=passes.centroids)])  # noqa: B023
            now = now._replace(centroids=passes.centroids)
            best = [min([*best, now], key=lambda attempt: attempt.objective[-1])]
    centroids, objective, search = best[0]
    centroids = (
        jax.numpy.asarray(centroids) if rows.shift is None else np.asarray(centroids) + rows.shift
    )
    return Fit(centroids, np.array(objective), tuple(search))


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
    restarts: int = 1,
    out: storage.PathLike | None = None,
    mesh: MeshLike = None,
    progress: bool = False,
) -> Fit:
    """Fit `k` centroids to rows. Labels come from `kmeans.assign`.

    Args:
        key: The same key gives the same result.
        x: [n, d] floats or integers: an array, tensor, data frame or file, or a list of those.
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
        restarts: Fit from this many starts, and keep the lowest objective.
        out: A folder to checkpoint in and resume from, which gets the centroids.
        mesh: See `make_mesh`.
        progress: Whether to show a progress bar.
    """
    rows = rows_of(x, weights, meshes.make_mesh(mesh))
    how = Learner(objective, precision, kernel, damping, batch_size=batch_size)
    given = key, rows, k, how, Effort(iterations, tolerance, restarts), init, Monitor(progress)
    if out is None:
        return fit_rows(*given)
    files = [part.path for part in getattr(rows, "parts", ()) if isinstance(part, ArrayFile)]
    with folders.claimed(out, files) as folder:
        fit = fit_rows(*given, folder)
        with folder.finishing(fit.centroids, fit.objective):
            return fit
