"""`jfeat kmeans` and `jfeat assign`: from files of rows to a folder of results."""

from collections.abc import Callable, Sequence
from typing import Any, get_args

import jax
import numpy as np

from jfeat import outputs, storage
from jfeat.arrays import LARGEST, outgrows_float32
from jfeat.clustering import fit as clustering
from jfeat.clustering import folder as folders
from jfeat.clustering.labels import labelled
from jfeat.clustering.starts import Init
from jfeat.clustering.ways import Learner
from jfeat.data.matrices import ArrayFile
from jfeat.data.rows import HostRows
from jfeat.errors import require
from jfeat.kmeans import objectives
from jfeat.kmeans.assignment import offset_of
from jfeat.monitor import Monitor
from jfeat.parallel import hosts
from jfeat.parallel import mesh as meshes
from jfeat.runs import model_file


def _label(
    write: Callable[..., None], rows: HostRows, centroids: Any, objective: Any, top: int | None
) -> str:
    sizes = np.zeros(len(centroids), np.int64)
    with Monitor(hosts.is_first()).stage("labelling", rows.n) as tick:
        for batch in labelled(rows, np.asarray(centroids), objective, top):
            if not np.isfinite(batch["scores"]).all():
                raise rows.complain()
            for name, array in batch.items():
                write(name, array, rows.n)
            sizes += np.bincount(batch["labels"], minlength=len(sizes))
            tick(len(batch["labels"]))
    write("sizes", sizes)
    return f"{np.count_nonzero(sizes):,} clusters of {rows.n:,} rows"


def _opened(files: Sequence[str], k: int, top: int | None) -> list[ArrayFile]:
    require(files, "there is no file of rows; give one or more")
    require(top is None or 1 <= top <= k, f"top is {top}; choose 1 to {k}")
    return [ArrayFile(file) for file in files]


def cluster_files(
    files: Sequence[str],
    k: int,
    how: Learner,
    out: storage.PathLike,
    *,
    seed: int,
    mesh: meshes.MeshLike,
    init: str,
    weights: str | None,
    top: int | None,
    **effort: Any,
) -> str:
    """Fit, label, and write. No file appears until all of them are whole. Returns a summary."""
    require(0 <= seed < 2**63, f"seed is {seed}; choose 0 to {2**63 - 1}")
    named = init in get_args(Init)
    require(named or "." in init, f"init is {init!r}; give kmeans++, rows, gaussian or a file")
    parts = _opened(files, k, top)
    start, weighing = (name and ArrayFile(name) for name in (None if named else init, weights))
    with folders.claimed(out, [file.path for file in (*parts, start, weighing) if file]) as folder:
        rows = HostRows(meshes.make_mesh(mesh), parts, weighing and weighing[:])
        given = rows, k, how, clustering.Effort(**effort), start[:] if start else init
        fit = clustering.fit_rows(jax.random.key(seed), *given, Monitor(hosts.is_first()), folder)
        with folder.finishing(fit.centroids, fit.objective) as write:
            found = _label(write, rows, fit.centroids, how.objective, top)
    passes = len(fit.objective)
    unfinished = not fit.converged and passes == effort["iterations"]
    return (
        f"{found}; objective {fit.objective[-1]:.6g} in pass {passes}"
        f"{', and still improving (raise --iterations for more)' * unfinished}. Wrote {out}"
    )


def assign_files(
    folder: Any,
    files: Sequence[str],
    out: Any,
    *,
    top: int | None = None,
    objective: str | None = None,
    mesh: meshes.MeshLike = None,
) -> str:
    """Label rows by the centroids in a fit's folder. Returns a summary."""
    folder, out = storage.locate(folder), storage.locate(out)
    saved = folder / "centroids.npy"
    finished, taken = hosts.on_first(lambda: [saved.exists(), (out / saved.name).exists()])
    require(finished, f"{folder} holds no finished fit; give the --out of jfeat kmeans")
    require(not taken, f"{out} holds a fit and its labels; choose another")
    data = hosts.on_first(lambda: model_file.pack({"centroids": ArrayFile(saved)[:]}, {}))
    centroids = model_file.unpack(data)[0]["centroids"]
    recorded = hosts.on_first(lambda: folders.objective_in(folder))
    require(recorded or objective, f"{folder} does not record its objective; give --objective")
    require(
        len({recorded, objective} - {None}) == 1, f"{folder} is a {recorded} fit; drop --objective"
    )
    objectives.check_objective(objective := str(recorded or objective))
    parts = _opened(files, len(centroids), top)
    rows = HostRows(meshes.make_mesh(mesh), parts)
    objectives.check_shapes(centroids, parts[0])
    require(np.abs(centroids).max() <= 2 * LARGEST, f"{saved} holds NaN or huge values; fit again")
    if objective == "euclidean" and (rows.outgrows_float32 or outgrows_float32(centroids)):
        rows.shift = offset_of(centroids.astype(np.float64))
    paths = [out / f"{name}.npy" for name in folders.LABELS]
    with (
        hosts.entered_on_first(outputs.claimed(paths, [part.path for part in parts])),
        folders.replacing(out, folders.LABELS) as write,
    ):
        return f"{_label(write, rows, centroids, objective, top)}. Wrote {out}"
