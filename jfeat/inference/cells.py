"""A layer's cells, shared out along the model axis so that no device holds all of its filters."""

import dataclasses

import numpy as np
from jax.sharding import Mesh

from jfeat.arrays import ceil_div
from jfeat.grouping import Groups
from jfeat.network import Layer, Network, filters_of, locate
from jfeat.parallel import mesh as meshes


def members_of(network: Network, name: str | None) -> np.ndarray:
    """[cells, width]: the simple cells behind each cell of a layer, then -1."""
    index, pool = locate(network, name)
    layer = network.layers[index]
    if pool and layer.groups:
        return np.asarray(layer.groups.members)
    return np.arange(layer.cells, dtype=np.int32)[:, None]


def _used(members: np.ndarray) -> np.ndarray:
    return np.unique(members[members >= 0])


def cut_down(layer: Layer, members: np.ndarray, filters: int | None = None) -> Layer:
    """A layer whose groups are `members`, with only the filters that they need.

    If each cell needs just its own, those are repeated up to `filters`.
    """
    whole = np.zeros(len(members), bool)
    if not layer.alone:
        groups = Groups(members, whole, layer.cells)
        return dataclasses.replace(layer, groups=groups, pooled=None)
    used = _used(members)
    count = filters or len(used)
    own = np.where(members < 0, -1, np.searchsorted(used, members)).astype(np.int32)
    on_host = dataclasses.replace(layer, filters=np.asarray(layer.filters))
    return dataclasses.replace(
        layer,
        filters=filters_of(on_host, np.resize(used, count)),
        groups=Groups(own, whole, count),
        pooled=np.arange(count, dtype=np.int32),
        activation=layer.alone,
    )


def share_out(mesh: Mesh, layer: Layer, members: np.ndarray) -> Layer:
    """Each model shard's `cut_down` to an equal run of the cells, wrapped. The last is padded."""
    shards = mesh.shape[meshes.MODEL]
    runs = members[np.minimum(np.arange(ceil_div(len(members), shards) * shards), len(members) - 1)]
    runs = runs.reshape(shards, -1, members.shape[1])
    most = max(len(_used(run)) for run in runs)
    return meshes.shard_rows(
        mesh, lambda shard: meshes.wrap(cut_down(layer, runs[shard], most)), meshes.MODEL
    )
