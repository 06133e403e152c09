"""Grouping a layer's filters on the mesh."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jfeat import grouping
from jfeat.arrays import unit
from jfeat.clustering.labels import labelled
from jfeat.clustering.passes import host_rng
from jfeat.config import LayerConfig
from jfeat.data.rows import HostRows
from jfeat.kmeans import Objective
from jfeat.parallel import mesh as meshes
from jfeat.parallel.mesh import BY_DATA, BY_MODEL, MODEL, WHOLE

log = logging.getLogger("jfeat")

NEIGHBOURS = 48  # listed for each filter; few groups hold so many of one member's
# Listing costs one product of all filters with all, and a group without it about this many rows.
MEMBERS = 8
WORTHWHILE = 2**34  # seeds times filters' values, below which listing takes longer to compile


@functools.cache
def _compiled(mesh: Mesh, f: Callable[..., Any], k: int, **options: Any) -> Any:
    """`f(filters, numbers, **shared)` with filters on the model axis, numbers on the other."""
    axis = MODEL if mesh.shape[MODEL] > 1 else None

    def run(filters: Array, numbers: Array, shared: dict[str, Any]) -> Any:
        with jax.named_scope("grouping"):
            return f(filters, numbers, model_axis=axis, cells=k, **shared, **options)

    return meshes.spread(mesh, run, (BY_MODEL, BY_DATA, WHOLE), BY_DATA)


def _apply(
    mesh: Mesh, run: Callable[..., Any], filters: np.ndarray, numbers: np.ndarray, **shared: Any
) -> Any:
    given = meshes.deal(mesh, filters, axis=MODEL), meshes.deal(mesh, numbers.astype(np.int32))
    return jax.tree.map(lambda a: a[: len(numbers)], meshes.to_host(mesh, run(*given, shared)))


def derive_tau(mesh: Mesh, filters: np.ndarray, quantile: float, signed: bool) -> float:
    """`grouping.derive_tau` on the mesh."""
    nearest = _compiled(mesh, grouping.nearest_distances, len(filters), signed=signed)
    distances = _apply(mesh, nearest, filters, grouping.tau_sample(len(filters)))
    return float(np.quantile(distances, quantile))


def neighbours(mesh: Mesh, filters: np.ndarray, m: int, signed: bool) -> grouping.Neighbours:
    """`grouping.neighbours` on the mesh."""
    filters = np.asarray(unit(jax.numpy.asarray(filters, np.float32)))
    objective: Objective = "spherical" if signed else "gain-shape"
    found = list(labelled(HostRows(mesh, [filters], None), filters, objective, m))
    lists = [
        np.concatenate([batch[name] for batch in found]) for name in ("top_labels", "top_scores")
    ]
    return grouping.Neighbours(*meshes.replicate(mesh, lists))


def grow_whole(
    mesh: Mesh,
    filters: np.ndarray,
    seeds: np.ndarray,
    tau: float,
    delta: float,
    signed: bool,
    most: int | None = None,
) -> grouping.Groups:
    """`grouping.grow` on the mesh, up to `most` members.

    A group that is truncated before that is grown again, wider and among all.
    """
    k, left = len(filters), np.arange(len(seeds))
    most = min(most or k, k)
    listed = MEMBERS * len(seeds) >= k and len(seeds) * filters.size >= WORTHWHILE
    near = neighbours(mesh, filters, min(NEIGHBOURS, most + 1, k), signed) if listed else None
    members, width = np.full((len(seeds), 0), -1, np.int32), 256 if listed else 4096
    while len(left):
        grow = _compiled(mesh, grouping.grow, k, signed=signed, width=min(most, width))
        found = _apply(mesh, grow, filters, seeds[left], tau=tau, delta=delta, near=near)
        found = grouping.trim(found)
        wider = max(found.members.shape[1] - members.shape[1], 0)
        members = np.pad(members, ((0, 0), (0, wider)), constant_values=-1)
        members[left, : found.members.shape[1]] = found.members
        left, near, width = left[found.truncated & (found.sizes < most)], None, 8 * width
    return grouping.Groups(members, np.zeros(len(seeds), bool), k)


def _tightness(filters: np.ndarray, groups: grouping.Groups) -> np.ndarray:
    """Each group's mean cosine between members, whatever their signs."""
    members = (filters[row[row >= 0][:64]] for row in np.asarray(groups.members))
    units = (own / np.linalg.norm(own, axis=1, keepdims=True).clip(1e-37) for own in members)
    return np.array([np.abs(own @ own.T).mean() for own in units], np.float32)


def fit_groups(
    key: Array, mesh: Mesh, filters: np.ndarray, config: LayerConfig, name: str
) -> tuple[grouping.Groups, dict[str, Any]]:
    """A layer's groups, and figures about them for the metrics."""
    signed, k = config.activation != "abs", len(filters)
    tau = config.tau
    if tau is None:
        tau = derive_tau(mesh, filters, config.tau_quantile, signed)
    seed_key, select_key = jax.random.split(key)
    seeds = host_rng(seed_key).permutation(k)[: config.seeds]
    grown = grow_whole(mesh, filters, seeds, tau, config.delta, signed, config.max_members)
    assert config.groups is not None
    if config.groups == "all":
        grown = grouping.nested(grown) if config.selection == "nested" else grown
        groups = grouping.distinct(grown, min_size=config.min_members)
    else:
        assert config.selection != "nested"
        limits: dict[str, Any] = {"min_size": config.min_members, "overlap": config.overlap}
        # A group keeps out those that overlap it, and a loose one has often taken in strangers.
        limits["merit"] = _tightness(filters, grown) if config.selection == "distinct" else None
        groups = grouping.select(
            select_key, grown, config.groups, method=config.selection, **limits
        )
    sizes = np.asarray(groups.sizes)
    singles = int((sizes < config.min_members).sum())
    if singles and jax.process_index() == 0:
        log.warning(
            "%s: only %d of %d groups formed at tau = %.2f, and single cells fill up; "
            "raise tau or tau_quantile for more",
            name,
            len(sizes) - singles,
            len(sizes),
            tau,
        )
    figures = {
        "tau": tau,
        "groups": len(sizes),
        "median_size": float(np.median(sizes)),
        "largest": int(sizes.max()),
        "singles": singles,
    }
    return groups, figures
