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
from jfeat.parallel.mesh import BY_DATA, BY_MODEL, MODEL


@functools.cache
def _compiled(mesh: Mesh, plan: Plan) -> tuple[Any, Any]:
    def scored(given: Any, x: Any) -> tuple[Array, Array]:
        return assignment.scored(plan, *meshes.unwrap(given), x)

    ready = functools.partial(assignment.ready, plan)
    return (
        meshes.spread(mesh, lambda centroids: meshes.wrap(ready(centroids)), BY_MODEL, BY_MODEL),
        meshes.spread(mesh, scored, (BY_MODEL, BY_DATA), BY_DATA),
    )


def _on_mesh(rows: HostRows, centroids: Any, objective: Objective, m: int) -> Iterator[Any]:
    mesh = rows.mesh
    ready, scored = _compiled(mesh, plan_on(mesh, objective, rows.n, *centroids.shape, ranks=m))
    given = ready(meshes.deal(mesh, centroids, axis=MODEL))

    def label(index: int) -> list[np.ndarray]:
        found = meshes.to_host(mesh, scored(given, rows.batch(index)[0]))
        return [a[rows.numbers(index) < rows.n] for a in found]

    return in_order(label, range(rows.batches), mesh)


def _as_given(rows: HostRows, centroids: Any, objective: Objective, m: int) -> Iterator[Any]:
    """A fit's shift costs digits to rows that lie near zero, and `top` sees to those."""
    for start in range(0, rows.n, rows.size):
        x = np.concatenate(rows.between(start, min(start + rows.size, rows.n)))
        yield map(np.asarray, assignment.top(centroids, x, m, objective=objective)[:2])


def labelled(
    rows: HostRows, centroids: np.ndarray, objective: Objective, top: int | None
) -> Iterator[dict[str, np.ndarray]]:
    """What `kmeans.assign` and `kmeans.top` give, a batch at a time."""
    label = _on_mesh if rows.shift is None else _as_given
    for labels, scores in label(rows, centroids, objective, top or 1):
        few = {"top_labels": labels, "top_scores": scores} if top else {}
        yield {"labels": labels[:, 0], "scores": scores[:, 0], **few}
