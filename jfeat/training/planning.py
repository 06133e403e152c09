"""What a config needs on a mesh, before it runs."""

import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jfeat import devices
from jfeat.arrays import ceil_div, round_up
from jfeat.clustering.passes import REMEMBERING
from jfeat.clustering.steps import Steps, plan_on
from jfeat.config import Config, LayerConfig
from jfeat.errors import require
from jfeat.kmeans.search import Rows
from jfeat.parallel import mesh as meshes
from jfeat.parallel.mesh import BY_DATA, BY_MODEL, DATA, MODEL, WHOLE
from jfeat.runs.settings import Sizes, layer_sizes
from jfeat.training.features import batch_crops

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
    selection = layer.simple_cells * layer.groups if isinstance(layer.groups, int) else 0
    return max(update, 3 * 4 * sizes.d**2, selection)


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

    def held(tree: Any) -> int:
        return sum(
            np.prod(a.sharding.shard_shape(a.shape)) * a.dtype.itemsize
            for a in jax.tree.leaves(tree)
        )

    length, rows = ceil_div(layer.crops, mesh.shape[DATA]), layer.crops * sizes.positions
    _, step = batch_crops(length, *sizes)
    size, batches = step * sizes.positions * mesh.shape[DATA], ceil_div(length, step)
    passes = layer.iterations if length * sizes.positions <= REMEMBERING else 1
    plan = plan_on(mesh, layer.objective, rows, layer.cells, sizes.m, passes=passes)
    steps = Steps(mesh, plan, sizes.m)
    centroids = spec((round_up(layer.cells, mesh.shape[MODEL]), sizes.m), jnp.float32, BY_MODEL)
    x, weights = spec((size, sizes.m), jnp.bfloat16, BY_DATA), spec((size,), jnp.float32, BY_DATA)
    state = result(steps.begin.lower(centroids, spec((1, sizes.m), jnp.float32)).compile())
    prepare = steps.prepare.lower(state).compile()
    batch = Rows(x, *result(steps.prepare_rows.lower(state.origin, x, weights).compile()))
    book, bounds = result(prepare), result(steps.unknown.lower(weights).compile())
    tally = result(steps.no_tally.lower().compile())
    visit = steps.visit.lower(state, book, batch, bounds, tally).compile()
    advance = steps.advance.lower(jax.random.key(0), 0, state, tally, 0.0).compile()

    # Beside a step's own arrays, there are all rows' bounds, and the tally of earlier batches.
    memory = max(peak(prepare), peak(visit) + held(tally), peak(advance))
    return LayerPlan(
        *(rows, layer.cells, sizes.m, batches, int(memory + plan.skips * batches * held(bounds))),
        batch_bytes=_collective_bytes(visit, mesh),
        iteration_bytes=sum(_collective_bytes(compiled, mesh) for compiled in (prepare, advance)),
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
