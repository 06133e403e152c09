"""Refusing a run that cannot fit, before it starts."""

from jax.sharding import Mesh

from jfeat.arrays import ceil_div
from jfeat.config import Config, LayerConfig
from jfeat.errors import require
from jfeat.parallel import mesh as meshes
from jfeat.parallel.mesh import DATA, MODEL
from jfeat.runs.settings import Sizes, layer_sizes


def least_bytes(layer: LayerConfig, sizes: Sizes, shards: int) -> int:
    """What each device must hold at once, whatever the tile sizes: a lower bound."""
    update = (
        4 * layer.cells * sizes.m * max(3 // shards, 1)
    )  # old, sums and new; or all at the start
    selection = layer.simple_cells * layer.groups if isinstance(layer.groups, int) else 0
    return max(update, 3 * 4 * sizes.d**2, selection)


def require_room(config: Config, mesh: Mesh, cache_bytes: int | None) -> None:
    """Refuse a run that cannot fit."""
    require(cache_bytes is None or cache_bytes >= 0, "the cache cannot be negative")
    room = meshes.device_bytes(mesh)
    for index, (layer, sizes) in enumerate(zip(config.layers, layer_sizes(config), strict=True)):
        rows = ceil_div(layer.crops * sizes.positions, mesh.shape[DATA])
        needed = least_bytes(layer, sizes, mesh.shape[MODEL]) + min(
            cache_bytes or 0, 2 * rows * sizes.m
        )
        require(
            needed <= room,
            f"layers.{index} needs at least {needed / 1e9:.1f} GB on each device, "
            f"which has {room / 1e9:.1f} GB; "
            "use fewer cells, groups or components, or a smaller cache",
        )
