"""What a config needs on a mesh, before it runs."""

import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jfeat import devices, kmeans
from jfeat.arrays import ceil_div
from jfeat.config import Config, LayerConfig
from jfeat.errors import require
from jfeat.training import mesh as meshes
from jfeat.training.features import batch_crops
from jfeat.training.mesh import BY_DATA, DATA, MODEL, WHOLE
from jfeat.training.passes import Passes, Search
from jfeat.training.validation import Sizes, layer_sizes

_COLLECTIVE = re.compile(
    r"= (.*?) (?:all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-done)?\("
)


class LayerPlan(NamedTuple):
    rows: int
    k: int
    m: int  # whitened dimensions
    batches: int  # in each iteration
    memory: int  # bytes on each device, at the peak of an iteration, without images and cache
    batch_bytes: int  # that collectives deliver to each device for a batch
    iteration_bytes: int  # and once for each iteration
    operations: float  # of the search in all iterations
    devices: int


def least_bytes(layer: LayerConfig, sizes: Sizes) -> int:
    """What each device must hold at once, whatever the tile sizes: a lower bound."""
    update = 3 * 4 * layer.cells * sizes.m  # old centroids, sums and new centroids
    return max(update, 3 * 4 * sizes.d**2, layer.cells * layer.groups)


def require_room(config: Config, mesh: Mesh, cache_bytes: int | None) -> None:
    """Refuse a run that cannot fit."""
    require(cache_bytes is None or cache_bytes >= 0, "the cache cannot be negative")
    room = meshes.device_bytes(mesh)
    for index, (layer, sizes) in enumerate(zip(config.layers, layer_sizes(config), strict=True)):
        rows = ceil_div(layer.crops * sizes.positions, mesh.shape[DATA])
        needed = least_bytes(layer, sizes) + min(cache_bytes or 0, 2 * rows * sizes.m)
        require(
            needed <= room,
            f"layers.{index} needs at least {needed / 1e9:.1f} GB on each device, "
            f"which has {room / 1e9:.1f} GB; "
            "use fewer cells, groups or components, or a smaller cache",
        )


def _collective_bytes(compiled: Any, mesh: Mesh) -> int:
    """The size of every collective's result in a compiled program. A loop's body counts once."""
    shapes = [
        s
        for found in _COLLECTIVE.findall(compiled.as_text())
        for s in re.findall(r"[a-z]+(\d+)\[([\d,]*)\]", found)
    ]
    total = sum(
        int(bits) // 8 * int(np.prod([int(n) for n in dims.split(",") if n]))
        for bits, dims in shapes
    )
    return total if mesh.size > 1 else 0


def _plan_layer(layer: LayerConfig, sizes: Sizes, mesh: Mesh) -> LayerPlan:
    def spec(shape: tuple[int, ...], dtype: Any, sharded: Any = WHOLE) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, sharded))

    def result(compiled: Any) -> Any:
        return jax.tree.map(
            lambda a, s: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=s),
            compiled.out_info,
            compiled.output_shardings,
        )

    def peak(compiled: Any) -> int:
        used = compiled.memory_analysis()
        return (
            used.argument_size_in_bytes
            + used.output_size_in_bytes
            + used.temp_size_in_bytes
            - used.alias_size_in_bytes
        )

    length = ceil_div(layer.crops, mesh.shape[DATA])
    step = batch_crops(length, sizes.positions * sizes.d)
    size = step * sizes.positions * mesh.shape[DATA]
    passes = Passes(mesh, "gain-shape", layer.cells, sizes.m)
    centroids = spec((layer.cells, sizes.m), jnp.float32)
    prepare = passes.prepare.lower(centroids, Search("int8")).compile()
    total = result(passes.start.lower().compile())
    x, weights = spec((size, sizes.m), jnp.bfloat16, BY_DATA), spec((size,), jnp.float32, BY_DATA)
    find = passes.find.lower(result(prepare), x).compile()
    add = passes.add.lower(total, centroids, x, weights, result(find), False).compile()
    close = passes.close.lower(total, centroids, False).compile()
    update = kmeans.update.lower(
        jax.random.key(0), centroids, result(close), objective="gain-shape"
    ).compile()

    # What a step does not take may still be alive: the centroids, their codes, and a span's sums.
    whole, share = 4 * layer.cells * sizes.m, 4 * layer.cells * sizes.m // mesh.shape[MODEL]
    codes = (
        sum(a.size * a.dtype.itemsize for a in jax.tree.leaves(result(prepare)))
        // mesh.shape[MODEL]
    )
    memory = max(
        peak(prepare),
        peak(find) + whole + 2 * share,
        peak(add) + codes + share,
        peak(close) + codes,
        peak(update) + codes,
    )
    rows = layer.crops * sizes.positions
    return LayerPlan(
        *(
            rows,
            layer.cells,
            sizes.m,
            ceil_div(length, step),
            memory,
            _collective_bytes(find, mesh) + _collective_bytes(add, mesh),
        ),
        iteration_bytes=sum(
            _collective_bytes(compiled, mesh) for compiled in (prepare, close, update)
        ),
        operations=2.0 * rows * layer.cells * sizes.m * layer.iterations,
        devices=mesh.size,
    )


def plan(config: Config, mesh: meshes.MeshLike, memory: int) -> list[LayerPlan]:
    """Compile each layer's K-means step, tiled for accelerators of `memory` bytes, and read it.

    The mesh may be of virtual CPU devices. Nothing runs, and no array is allocated.
    """
    sizes, mesh = layer_sizes(config), meshes.make_mesh(mesh)
    with devices.assume_accelerator(memory):
        return [
            _plan_layer(layer, size, mesh) for layer, size in zip(config.layers, sizes, strict=True)
        ]


def describe(plans: list[LayerPlan], memory_gb: float, rate: float) -> str:
    lines = []
    for number, p in enumerate(plans, 1):
        verdict = "fits in" if p.memory <= memory_gb * 1e9 else "DOES NOT FIT in"
        lines += [
            f"Layer {number}: {p.rows:,} rows x {p.m:,}, k = {p.k:,}, "
            f"{p.batches:,} batches an iteration",
            f"  memory per device   {p.memory / 1e9:.2f} GB, which {verdict} {memory_gb:g} GB",
            f"  collectives         {p.batch_bytes / 1e6:,.2f} MB a batch, "
            f"{p.iteration_bytes / 1e6:,.2f} MB an iteration",
            f"  FLOPs               {p.operations:.3g}",
            f"  time (an estimate)  {p.operations / (p.devices * rate * 1e12):,.1f} s at "
            f"{rate:g} TFLOP/s a device",
        ]
    lines.append(
        "Memory and collectives are read from the portable K-means step as compiled for "
        "virtual CPU devices;\n"
        "images and the feature cache use what is left. The estimate covers the search alone."
    )
    return "\n".join(lines)
