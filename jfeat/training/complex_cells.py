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
from jfeat.clustering.passes import host_rng
from jfeat.config import LayerConfig
from jfeat.parallel import mesh as meshes
from jfeat.parallel.mesh import BY_DATA, BY_MODEL, MODEL, WHOLE

log = logging.getLogger("jfeat")


@functools.cache
def _compiled(mesh: Mesh, f: Callable[..., Any], k: int, **options: Any) -> Any:
    """`f(filters, numbers, **thresholds)` with filters on the model axis, numbers on the other."""
    axis = MODEL if mesh.shape[MODEL] > 1 else None

    def run(filters: Array, numbers: Array, thresholds: dict[str, Array]) -> Any:
        with jax.named_scope("grouping"):
            return f(filters, numbers, model_axis=axis, cells=k, **thresholds, **options)

    return meshes.spread(mesh, run, (BY_MODEL, BY_DATA, WHOLE), BY_DATA)


def _apply(
    mesh: Mesh,
    run: Callable[..., Any],
    filters: np.ndarray,
    numbers: np.ndarray,
    **thresholds: float,
) -> Any:
    given = meshes.deal(mesh, filters, axis=MODEL), meshes.deal(mesh, numbers.astype(np.int32))
    return jax.tree.map(lambda a: a[: len(numbers)], meshes.to_host(mesh, run(*given, thresholds)))


def derive_tau(mesh: Mesh, filters: np.ndarray, quantile: float, signed: bool) -> float:
    """`grouping.derive_tau` on the mesh."""
    nearest = _compiled(mesh, grouping.nearest_distances, len(filters), signed=signed)
    distances = _apply(mesh, nearest, filters, grouping.tau_sample(len(filters)))
    return float(np.quantile(distances, quantile))


def grow_whole(
    mesh: Mesh, filters: np.ndarray, seeds: np.ndarray, tau: float, delta: float, signed: bool
) -> grouping.Groups:
    """`grouping.grow` on the mesh, with as much width as it takes."""
    k, width = len(filters), min(len(filters), 4096)
    while True:
        grow = _compiled(mesh, grouping.grow, k, signed=signed, width=width)
        groups = _apply(mesh, grow, filters, seeds, tau=tau, delta=delta)
        if not groups.truncated.any():
            return grouping.trim(groups)
        width = min(k, 8 * width)


def fit_groups(
    key: Array, mesh: Mesh, filters: np.ndarray, config: LayerConfig, name: str
) -> tuple[grouping.Groups, dict[str, Any]]:
    """A layer's groups, and figures about them for the metrics."""
    signed, k = config.activation == "linear", len(filters)
    tau = config.tau
    if tau is None:
        tau = derive_tau(mesh, filters, config.tau_quantile, signed)
    seed_key, select_key = jax.random.split(key)
    seeds = host_rng(seed_key).permutation(k)[: config.seeds]
    grown = grow_whole(mesh, filters, seeds, tau, config.delta, signed)
    groups = grouping.select(
        select_key,
        grown,
        config.groups,
        method=config.selection,
        min_size=config.min_members,
        overlap=config.overlap,
    )
    sizes = np.asarray(groups.sizes)
    singles = int((sizes < config.min_members).sum())
    if singles and jax.process_index() == 0:
        log.warning(
            "%s: only %d of %d groups formed at tau = %.2f, and single cells fill up; "
            "raise tau or tau_quantile for more",
            name,
            config.groups - singles,
            config.groups,
            tau,
        )
    figures = {
        "tau": tau,
        "median_size": float(np.median(sizes)),
        "largest": int(sizes.max()),
        "singles": singles,
    }
    return groups, figures
