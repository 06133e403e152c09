"""The paper's K-means step, compiled for virtual devices of 16 GB: its memory and collectives."""

import json
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jfeat import devices
from jfeat.arrays import ceil_div, round_up
from jfeat.clustering.steps import Steps, plan_on
from jfeat.clustering.ways import REMEMBERING
from jfeat.config import PAPER
from jfeat.kmeans.operands import Rows
from jfeat.parallel.mesh import BY_DATA, BY_MODEL, DATA, MODEL, WHOLE, make_mesh
from jfeat.runs.settings import layer_sizes
from jfeat.training.features import batch_crops

_COLLECTIVE = re.compile(
    r"= (.*?) (?:all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-done)?\("
)


def _collective_bytes(compiled, mesh):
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


def measure(layer, sizes, mesh):
    def spec(shape, dtype, sharded=WHOLE):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, sharded))

    def result(compiled):
        return jax.tree.map(
            lambda a, s: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=s),
            compiled.out_info,
            compiled.output_shardings,
        )

    def peak(compiled):
        used = compiled.memory_analysis()
        return (
            used.argument_size_in_bytes
            + used.output_size_in_bytes
            + used.temp_size_in_bytes
            - used.alias_size_in_bytes
        )

    def held(tree):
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
    state = result(steps.begin.lower(centroids, spec((31, sizes.m), jnp.float32)).compile())
    prepare = steps.prepare.lower(state).compile()
    batch = Rows(x, *result(steps.prepare_rows.lower(state.frame, x, weights).compile()))
    book, bounds = result(prepare), result(steps.unknown.lower(weights).compile())
    tally = result(steps.no_tally.lower().compile())
    visit = steps.visit.lower(state, book, batch, bounds, tally).compile()
    advance = steps.advance.lower(jax.random.key(0), 0, state, tally, 0.0).compile()

    # Beside a step's own arrays, there are all rows' bounds, and the tally of earlier batches.
    memory = max(peak(prepare), peak(visit) + held(tally), peak(advance))
    return {
        "memory": int(memory + plan.skips * batches * held(bounds)),
        "batch": _collective_bytes(visit, mesh),
        "iteration": sum(_collective_bytes(compiled, mesh) for compiled in (prepare, advance)),
    }


if __name__ == "__main__":
    mesh = make_mesh("x".join(sys.argv[1:]))
    with devices.assume_accelerator(16 * 10**9):
        print(json.dumps(measure(PAPER.layers[1], layer_sizes(PAPER)[1], mesh)))
