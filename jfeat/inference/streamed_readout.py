"""The readout on a mesh, over rows that may exceed memory."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from jfeat import readout
from jfeat.arrays import ceil_div, power_of_two, take
from jfeat.clustering.passes import host_rng
from jfeat.clustering.sweeps import in_order
from jfeat.data.rows import Indexed, rows_of
from jfeat.devices import on_cpu, tile_values
from jfeat.monitor import Tick
from jfeat.parallel import mesh as meshes
from jfeat.parallel.mesh import BY_DATA, DATA, MODEL, WHOLE
from jfeat.readout import Info, Readout


@functools.cache
def _compiled(mesh: Mesh, size: int, d: int, power: int) -> tuple[Any, Any]:
    """Both products for a batch, a tile at a time. Model shards take turns at the tiles."""
    shards = mesh.shape[MODEL]
    most = max(2**19 // d, 32) if on_cpu() else max(tile_values() // 4 // d, 1)
    tile = min(power_of_two(most), ceil_div(size, shards))

    def fold(f: Callable[[Array, Array], Array], start: Array) -> Array:
        def step(turn: Array, total: Array) -> Array:
            return f(total, (turn * shards + lax.axis_index(MODEL)) * tile + jnp.arange(tile))

        return lax.psum(lax.fori_loop(0, ceil_div(size, tile * shards), step, start), MODEL)

    def times(x: Any, origin: Array, w: Array) -> Array:
        def add(total: Array, at: Array) -> Array:
            return total.at[at].set(readout.times(take(x, at), origin, w), mode="drop")

        return fold(add, jnp.zeros((size, w.shape[1]), jnp.float32))

    def sums(x: Any, origin: Array, r: Array) -> Array:
        def add(total: Array, at: Array) -> Array:
            own = r.at[at].get(mode="fill", fill_value=0)
            return total + readout.sums(take(x, at), origin, own, power=power)

        return lax.psum(fold(add, jnp.zeros((r.shape[1], d), jnp.float32)), DATA)

    return (
        meshes.spread(mesh, times, (BY_DATA, WHOLE, WHOLE), BY_DATA),
        meshes.spread(mesh, sums, (BY_DATA, WHOLE, BY_DATA), WHOLE),
    )


def _products(rows: Indexed, tick: Tick) -> readout.Products:
    mesh, compiled = rows.mesh, functools.partial(_compiled, rows.mesh, rows.size, rows.d)

    def times(origin: Array, w: Array) -> Array:
        given = meshes.replicate(mesh, (np.asarray(origin), np.asarray(w)))
        out = np.empty((rows.n + 1, w.shape[1]), np.float32)

        def run(index: int) -> None:
            found = compiled(1)[0](rows.batch(index)[0], *given)
            out[rows.numbers(index)] = meshes.to_host(mesh, found)

        list(in_order(run, range(rows.batches), mesh))
        tick()
        return jnp.asarray(out[:-1])

    def sums(origin: Array, r: Array, *, power: int = 1) -> Array:
        placed = meshes.replicate(mesh, np.asarray(origin))
        padded = meshes.padded(np.asarray(r), rows.n + 1)

        def run(index: int) -> np.ndarray:
            own = meshes.deal(mesh, padded[rows.numbers(index)])
            return meshes.to_host(mesh, compiled(power)[1](rows.batch(index)[0], placed, own))

        total = functools.reduce(np.add, in_order(run, range(rows.batches), mesh))
        if not np.isfinite(total).all():
            raise rows.complain()
        return jnp.asarray(total)

    return readout.Products(times, sums)


def _while(goes_on: Callable[[Any], Any], body: Callable[[Any], Any], carry: Any) -> Any:
    while goes_on(carry):
        carry = body(carry)
    return carry


def fit_readout(
    key: Array,
    x: Any,
    labels: Any,
    *,
    classes: int,
    penalty: float | None = None,
    mesh: meshes.MeshLike = None,
    tick: Tick = lambda: None,
) -> tuple[Readout, Info]:
    """`readout.fit` for the rows that `fit_kmeans` takes, such as `.npy` files beyond memory.

    `tick` is called after each step.
    """
    rows, labels = rows_of(x, None, meshes.make_mesh(mesh)), np.asarray(labels)
    readout.check((rows.n, rows.d), labels, classes, penalty)
    sample = jnp.asarray(rows.sample(host_rng(key), readout.SAMPLE)[0])
    given = _products(rows, tick), sample, jnp.asarray(labels, jnp.int32)
    return jax.device_get(
        readout.fit_by(key, *given, classes=classes, penalty=penalty, loop=_while)
    )
