"""`jfeat kmeans`: from `.npy` files to a folder of results."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

import jax
import numpy as np

from jfeat import outputs
from jfeat.clustering import fit as clustering
from jfeat.clustering.labels import labelled
from jfeat.clustering.passes import Learner
from jfeat.data.npy import NpyFile, write_header
from jfeat.data.rows import HostRows
from jfeat.errors import require
from jfeat.kmeans import Objective
from jfeat.monitor import Monitor
from jfeat.parallel import hosts
from jfeat.parallel import mesh as meshes

OUTPUTS = ("centroids", "labels", "scores", "sizes", "objective", "top_labels", "top_scores")


def _write(
    paths: dict[str, Path],
    rows: HostRows,
    fit: clustering.Fit,
    objective: Objective,
    top: int | None,
    monitor: Monitor,
) -> tuple[np.ndarray, list[str]]:
    """Label the rows and write all results. Returns the clusters' sizes, and what was written."""
    k = len(fit.centroids)
    centroids, sizes = np.asarray(fit.centroids), np.zeros(k, np.int64)

    with contextlib.ExitStack() as stack, monitor.stage("labelling", rows.n) as tick:
        streams: dict[str, Any] = {}
        for batch in labelled(rows, centroids, objective, top):
            for name, array in batch.items():
                if name not in streams:
                    streams[name] = stack.enter_context(hosts.file_on_first(paths[name]))
                    write_header(streams[name], array.dtype, (rows.n, *array.shape[1:]))
                streams[name].write(array.tobytes())
            sizes += np.bincount(batch["labels"], minlength=k)
            tick(len(batch["labels"]))
        for name, array in (
            ("centroids", centroids),
            ("sizes", sizes),
            ("objective", fit.objective),
        ):
            streams[name] = stack.enter_context(hosts.file_on_first(paths[name]))
            write_header(streams[name], array.dtype, array.shape)
            streams[name].write(array.tobytes())
        for stream in streams.values():
            stream.flush()  # a full disk shows now, while the old results are whole
        for path in paths.values() if hosts.is_first() else ():
            path.unlink(missing_ok=True)  # so that old and new never mix
    return sizes, list(streams)


def cluster_files(
    files: Sequence[str],
    k: int,
    how: Learner,
    out: Path,
    *,
    seed: int,
    mesh: meshes.MeshLike,
    iterations: int,
    tolerance: float,
    init: str,
    weights: str | None,
    top: int | None,
) -> str:
    """Fit, label, and write. No file appears until all of them are whole. Returns a summary."""
    require(files, "there is no file to cluster; give one or more .npy files")
    require(top is None or 1 <= top <= k, f"top is {top}; choose 1 to {k}")
    named = init in get_args(clustering.Init)
    require(
        named or init.endswith(".npy"),
        f"init is {init!r}; give kmeans++, rows, gaussian or an .npy file",
    )
    paths = {name: out / f"{name}.npy" for name in OUTPUTS}
    inputs = [*files, *filter(None, [weights, None if named else init])]
    with hosts.entered_on_first(outputs.claimed(list(paths.values()), inputs)):
        rows = HostRows(
            meshes.make_mesh(mesh),
            [NpyFile(file) for file in files],
            weights and NpyFile(weights)[:],
        )
        monitor = Monitor(hosts.is_first())
        start = init if named else NpyFile(init)[:]
        fit = clustering.fit_rows(
            jax.random.key(seed), rows, k, how, iterations, start, tolerance, monitor
        )
        sizes, written = _write(paths, rows, fit, how.objective, top, monitor)
    return (
        f"{np.count_nonzero(sizes):,} clusters of {rows.n:,} rows; "
        f"objective {fit.objective[-1]:.6g} "
        f"in pass {len(fit.objective)}. "
        f"Wrote {', '.join(f'{name}.npy' for name in written)} in {out}"
    )
