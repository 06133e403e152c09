"""Commands for K-means on rows in files."""

from typing import Any, Literal

from tyro.conf import Positional

from jfeat.cli.common import say
from jfeat.program import program


def kmeans(
    files: Positional[list[str]],
    k: int,
    objective: Literal["gain-shape", "spherical", "euclidean"],
    out: str,
    iterations: int = 10,
    seed: int = 0,
    init: str = "kmeans++",
    weights: str | None = None,
    tolerance: float = 0.0,
    restarts: int = 1,
    batch_size: int | None = None,
    top: int | None = None,
    precision: Literal["int8", "bfloat16", "float32"] | None = None,
    kernel: Literal["portable", "hopper", "tpu"] | None = None,
    mesh: str | None = None,
) -> None:
    """Cluster rows, and write centroids, labels, scores and sizes. Run it again to resume.

    Args:
        files: Arrays [rows, d] in .npy, .npz, safetensors or Parquet files, in the order that the
            labels will have. They may exceed memory. FILE#NAME chooses an array or column.
        k: How many centroids.
        objective: The largest |dot|, the largest cosine, or the smallest distance.
        out: A folder for the results.
        iterations: Passes over all rows.
        seed: The same seed gives the same result.
        init: kmeans++, rows, gaussian, or an .npy file of centroids.
        weights: An .npy file with a weight for each row.
        tolerance: Stop once a pass lowers the objective by less than this share of it.
        restarts: Fit from this many starts, and keep the lowest objective.
        batch_size: Update after each random batch of this many rows.
        top: Also write each row's best few centroids.
        precision: Search every row in every pass, starting at this precision.
        kernel: By default, the fastest known to work on this device.
        mesh: DATAxMODEL; by default, all devices share the rows.
    """
    with program():
        from jfeat.clustering.files import cluster_files
        from jfeat.clustering.ways import Learner

        how = Learner(objective, precision, kernel, batch_size=batch_size)
        options: dict[str, Any] = {
            "iterations": iterations,
            "tolerance": tolerance,
            "restarts": restarts,
            "init": init,
            "weights": weights,
            "top": top,
        }
        say(cluster_files(files, k, how, out, seed=seed, mesh=mesh, **options))


def assign(
    fit: Positional[str],
    files: Positional[list[str]],
    out: str,
    top: int | None = None,
    objective: Literal["gain-shape", "spherical", "euclidean"] | None = None,
    mesh: str | None = None,
) -> None:
    """Label new rows by the centroids that jfeat kmeans found, and write labels, scores and sizes.

    Args:
        fit: The folder of a finished fit.
        files: As for kmeans.
        out: Another folder, for the results.
        top: Also write each row's best few centroids.
        objective: Only for a folder that does not record it.
        mesh: DATAxMODEL; by default, all devices share the rows.
    """
    with program():
        from jfeat.clustering.files import assign_files

        say(assign_files(fit, files, out, top=top, objective=objective, mesh=mesh))
