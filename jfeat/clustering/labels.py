"""Exact labels for rows of any size, on a mesh."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from jax import Array
from jax.sharding import Mesh

from jfeat.clustering.steps import plan_on
from jfeat.clustering.sweeps import in_order
from jfeat.data.rows import HostRows
from jfeat.kmeans import Objective, assignment
from jfeat.kmeans.plan import Plan
from jfeat.parallel import mesh as meshes
from jfeat.parallel.mesh import BY_DATA, BY_MODEL, DATA, MODEL


@functools.cache
def _compiled(mesh: Mesh, plan: Plan) -> tuple[Any, Any]:
    def scored(given: Any, x: Any) -> tuple[Array, Array]:
        return assignment.scored(plan, *meshes.unwrap(given), x)

    ready = functools.partial(assignment.ready, plan)
    return (
        meshes.spread(mesh, lambda centroids: meshes.wrap(ready(centroids)), BY_MODEL, BY_MODEL),
        meshes.spread(mesh, scored, (BY_MODEL, BY_DATA), BY_DATA),
    )


def labelled(
    rows: HostRows, centroids: np.ndarray, objective: Objective, top: int | None
) -> Iterator[dict[str, np.ndarray]]:
    """What `kmeans.assign` and `kmeans.top` give, a batch at a time."""
    mesh, size, shards = rows.mesh, rows.size, rows.mesh.shape[DATA]
    plan = plan_on(mesh, objective, rows.n, *centroids.shape, ranks=top or 1)
    ready, scored = _compiled(mesh, plan)
    centroids = centroids if rows.shift is None else (centroids - rows.shift).astype(np.float32)
    given = ready(meshes.deal(mesh, centroids, axis=MODEL))

    def label(index: int) -> dict[str, np.ndarray]:
        new = np.concatenate(
            [s * size + rows.unseen((index * shards + s) * size) for s in range(shards)]
        )
        labels, scores = (a[new] for a in meshes.to_host(mesh, scored(given, rows.batch(index)[0])))
        few = {"top_labels": labels, "top_scores": scores} if top else {}
        return {"labels": labels[:, 0], "scores": scores[:, 0], **few}

    return in_order(label, range(rows.batches), mesh)
