"""Grouping a layer's filters on the mesh."""

import functools
import logging
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jfeat import grouping
from jfeat.config import LayerConfig
from jfeat.training import mesh as meshes
from jfeat.training.clustering import host_rng
from jfeat.training.mesh import BY_BOTH, WHOLE

log = logging.getLogger("jfeat")


@functools.cache
def _grower(mesh: Mesh, signed: bool, width: int) -> Any:
    def grow(filters: Array, seeds: Array, tau: Array, delta: Array) -> grouping.Groups:
        with jax.named_scope("grouping"):
            return grouping.grow(filters, seeds, tau=tau, delta=delta, signed=signed, width=width)

    return meshes.spread(mesh, grow, (WHOLE, BY_BOTH, WHOLE, WHOLE), BY_BOTH)


def grow_whole(
    mesh: Mesh, filters: Array, seeds: np.ndarray, tau: float, delta: float, signed: bool
) -> grouping.Groups:
    """`grouping.grow` with the seeds shared among all devices, and as much width as it takes."""
    padded = meshes.scatter(mesh, seeds.astype(np.int32))
    width = min(len(filters), 4096)
    while True:
        groups = meshes.to_host(mesh, _grower(mesh, signed, width)(filters, padded, tau, delta))
        if not groups.truncated.any():
            return grouping.trim(jax.tree.map(lambda a: a[: len(seeds)], groups))
        width = min(len(filters), 8 * width)


def fit_groups(
    key: Array, mesh: Mesh, filters: Array, config: LayerConfig, name: str
) -> tuple[grouping.Groups, dict[str, Any]]:
    """A layer's groups, and figures about them for the metrics."""
    signed, k = config.activation == "linear", len(filters)
    tau = config.tau
    if tau is None:
        tau = float(grouping.derive_tau(filters, quantile=config.tau_quantile, signed=signed))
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
