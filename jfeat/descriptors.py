"""One row for each crop, for a classifier: some layers' maps, pooled over a grid."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jfeat import network as networks
from jfeat.arrays import any_sharding, ceil_div, map_tiles, pad_rows, power_of_two
from jfeat.devices import on_cpu, tile_values
from jfeat.errors import require
from jfeat.maps import pool_grid
from jfeat.network import Layer, Network


def usual_layers(network: Network) -> tuple[str, ...]:
    """What each lower layer passes up, and the top simple cells."""
    lower = (network.names_of(index)[-1] for index in range(len(network.layers) - 1))
    return (*lower, network.names_of(-1)[0])


def _pooled(
    layer: Layer, pool: bool, side: int, reduce: Callable[[Array], Array], below: Array
) -> Array:
    """[n, grid * grid * cells]. Simple cells come a block at a time, so that they stay in cache."""
    (k, m), room = layer.filters.shape, 2**17 if on_cpu() else tile_values() // 16
    block = min(k, power_of_two(max(room // side**2, 128))) if layer.alone and not pool else k

    def of_block(filters: Array) -> Array:
        respond = networks.responder(dataclasses.replace(layer, filters=filters), pool)

        def in_tile(x: Array) -> Array:
            maps = respond(x.reshape(-1, x.shape[2])).reshape(len(x), side, side, -1)
            return reduce(maps)

        return map_tiles(in_tile, x, max(room // (side**2 * min(block, 512)), 1))

    x = networks.inputs(layer.field, below)
    if block == k:
        return of_block(layer.filters).reshape(len(x), -1)
    blocks = pad_rows(layer.filters, ceil_div(k, block) * block).reshape(-1, block, m)
    found = lax.map(of_block, blocks).reshape(len(blocks), len(x), -1, block)
    return jnp.moveaxis(found, 0, 2).reshape(*found.shape[1:3], -1)[:, :, :k].reshape(len(x), -1)


@any_sharding
@functools.partial(jax.jit, static_argnames=("layers", "grid", "blur", "mirror"))
def _describe(
    network: Network, images: Array, layers: tuple[str, ...], grid: int, blur: float, mirror: bool
) -> Array:
    places = [networks.locate(network, name) for name in layers]

    def reduce(maps: Array) -> Array:
        return maps if maps.shape[1] <= grid else pool_grid(maps, grid, blur=blur)

    def of_images(images: Array) -> Array:
        below = [images.reshape(*images.shape[:3], network.channels)]
        for layer in network.layers[: max(index for index, _ in places)]:
            one = Network((layer,), below[-1].shape[1], below[-1].shape[3])
            below.append(networks.forward(one, below[-1]))
        parts = []
        for index, pool in places:
            side = networks.side_of(network.lowest(index + 1))
            if pool and index + 1 < len(below):
                parts.append(reduce(below[index + 1]).reshape(len(images), -1))
            else:
                parts.append(_pooled(network.layers[index], pool, side, reduce, below[index]))
        x = jnp.concatenate(parts, axis=1)
        return x * lax.rsqrt(jnp.abs(x) + 1e-6)

    def in_tile(images: Array) -> Array:
        if not mirror:
            return of_images(images)
        both = of_images(jnp.concatenate([images, images[:, :, ::-1]]))
        return (both[: len(images)] + both[len(images) :]) / 2

    positions = networks.side_of(network.lowest(1)) ** 2 * (1 + mirror)
    return map_tiles(in_tile, images, max((2**13 if on_cpu() else 2**18) // positions, 1))


def describe(
    network: Network,
    images: Array,
    *,
    layers: tuple[str, ...] | None = None,
    grid: int = 3,
    blur: float = 0.5,
    mirror: bool = False,
) -> Array:
    """[n, d]: for each of `layers`, its map's means over a `grid`, under a signed square root.

    Images are as for `encode`. The default is `usual_layers`. `blur` is `pool_grid`'s, and a map
    that is no larger than the grid stays as it is. With `mirror`, a row is the mean of an image's
    and its mirror image's.
    """
    networks.check_images(network, images)
    require(grid >= 1, f"the grid is {grid}; choose 1 or more")
    require(0 <= blur < math.inf, f"blur is {blur}; choose 0 or more")
    return _describe(network, images, tuple(layers or usual_layers(network)), grid, blur, mirror)
