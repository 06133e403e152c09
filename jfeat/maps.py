"""A network over whole images, and pooling of its maps over space."""

import functools
from collections.abc import Callable
from typing import Any

import einops
import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import Array, lax

from jfeat import network as networks
from jfeat import patches, whitening
from jfeat.arrays import any_sharding, even_tile, map_tiles, matmul
from jfeat.devices import on_cpu
from jfeat.errors import require
from jfeat.network import Layer, Network

TILE = 160  # windows along a side, whose lower maps are held at once


def _by_patch(
    layer: Layer, pool: bool, maps: Array, rows: np.ndarray, columns: np.ndarray
) -> Array:
    """The layer's map, if its patch (i, j) is the `rows[i]` and `columns[j]` of the map below."""
    respond = networks.responder(layer, pool)

    def of_strips(at: tuple[Array, Array]) -> Array:
        x = maps[at[0][:, None], at[1]][:, :, columns]
        x = einops.rearrange(x, "s y j x c -> (s j) (y x c)")
        a = respond(whitening.normalize(x, eps=layer.field.eps))
        return a.reshape(len(at[0]), len(columns), -1)

    n = len(maps)
    strips = jnp.repeat(jnp.arange(n), len(rows)), jnp.tile(rows, (n, 1))
    found = map_tiles(of_strips, strips, max((256 if on_cpu() else 2**16) // len(columns), 1))
    return found.reshape(n, len(rows), *found.shape[1:])


def _by_position(
    layer: Layer, pool: bool, maps: Array, rows: np.ndarray, columns: np.ndarray
) -> Array:
    """`_by_patch` for a few filters: each position meets each part of them, and no patch is cut."""
    size, channels = layer.field.size, maps.shape[3]
    filters = matmul(networks.needed(layer, pool), layer.whitener.matrix.T)
    parts = einops.rearrange(filters, "k (y x c) -> y x c k", y=size, x=size)
    means = maps.mean(axis=3, keepdims=True)
    centred = maps - means
    products = jnp.einsum("nijc,yxck->yxnijk", centred, parts, precision=lax.Precision.HIGHEST)
    places = list(np.ndindex(size, size))

    def at(a: Array, y: int, x: int) -> Array:
        return a[:, rows[:, y]][:, :, columns[:, x]]

    levels = jnp.concatenate([at(means, *place) for place in places], axis=3)
    levels = levels - levels.mean(axis=3, keepdims=True)
    within = jnp.square(centred).sum(axis=3, keepdims=True) / channels
    variance = sum(at(within, *place) for place in places) / size**2 + layer.field.eps
    variance += jnp.square(levels).mean(axis=3, keepdims=True)
    a = sum(at(products[place], *place) for place in places)
    a += matmul(levels, parts.sum(axis=2).reshape(size**2, -1))
    a *= lax.rsqrt(jnp.where(variance == 0, 1, variance))
    a = a.reshape(-1, len(filters)) - matmul(filters, layer.whitener.mean)[None]
    return networks.cells_from(layer, pool, a).reshape(*levels.shape[:3], -1)


def _windows(network: Network, pool: bool, stride: int, images: Array) -> Array:
    """`feature_map` of the top layer. Each layer is computed once wherever a window needs it."""
    fields, side = [layer.field for layer in network.layers], networks.side_of(network)
    steps = np.cumprod([1] + [field.stride for field in fields])  # pixels between positions

    def reads(pixels: int) -> list[np.ndarray]:
        """Along one axis, what each layer and then each window takes from the map below it."""
        starts, found = np.arange(0, pixels - network.crop + 1, stride), []
        for step, size in zip(steps[::-1], [side] + [f.size for f in fields[::-1]], strict=True):
            wanted = starts[:, None] + step * np.arange(size)
            starts = np.unique(wanted)
            found.append(np.searchsorted(starts, wanted))
        return [wanted, *found[-2::-1]]

    maps, (*lower, top) = images, zip(*map(reads, images.shape[1:3]), strict=True)
    for number, (layer, (rows, columns)) in enumerate(zip(network.layers, lower, strict=True), 1):
        pools = layer.groups is not None and (pool or number < len(fields))
        few = layer.activation != "triangle" and len(networks.needed(layer, pools)) < maps.shape[3]
        maps = networks.powered(layer.field, maps)
        maps = (_by_position if few else _by_patch)(layer, pools, maps, rows, columns)
    return einops.rearrange(maps[:, top[0]][:, :, :, top[1]], "n i y j x c -> n i j (y x c)")


def _in_tiles(f: Callable[[Array], Array], axis: int, crop: int, stride: int, x: Array) -> Array:
    """`f(x)` for at most `TILE` windows along `axis` at once. The last tile overlaps."""
    count = patches.positions(x.shape[axis], size=crop, stride=stride)
    if (tile := even_tile(count, TILE)) == count:
        return f(x)

    @jax.jit  # so that it is traced once
    def piece(at: Array) -> Array:
        return f(lax.dynamic_slice_in_dim(x, at * stride, (tile - 1) * stride + crop, axis))

    def fill(whole: Array, at: Array) -> tuple[Array, None]:
        return lax.dynamic_update_slice_in_dim(whole, piece(at), at, axis), None

    starts = jnp.minimum(jnp.arange(0, count, tile), count - tile)
    like = piece(starts[0])  # never computed
    shape = (*like.shape[:axis], count, *like.shape[axis + 1 :])
    return lax.scan(fill, jnp.zeros_like(like, shape=shape), starts)[0]


@any_sharding
@functools.partial(jax.jit, static_argnames=("index", "pool", "stride"))
def _feature_map(network: Network, images: Array, index: int, pool: bool, stride: int) -> Array:
    f: Callable[[Array], Array] = functools.partial(
        _windows, network.lowest(index + 1), pool, stride
    )
    for axis in (2, 1):
        f = functools.partial(_in_tiles, f, axis, network.crop, stride)
    images = images.reshape(*images.shape[:3], network.channels)
    positions = images[0, ::stride, ::stride, 0].size + networks.side_of(network.lowest(1)) ** 2
    return map_tiles(f, images, max((2**12 if on_cpu() else 2**18) // positions, 1))


def feature_map(
    network: Network, images: Any, *, layer: str | None = None, stride: int | None = None
) -> Array:
    """`encode` of every window of images [n, h, w] or [n, h, w, 3]: [n, rows, columns, cells].

    Entry (i, j) is of the window whose top left corner is pixel (i, j) times `stride`. Windows
    share the most work at the first layer's stride, the default, or a multiple of it. Beside the
    images and the result, memory follows a tile of windows. The result is differentiable.
    """
    index, pool = networks.locate(network, layer)
    stride = network.layers[0].field.stride if stride is None else stride
    require(
        isinstance(stride, int | np.integer) and stride >= 1,
        f"the stride is {stride!r}; choose a whole number of pixels, 1 or more",
    )
    networks.check_images(network, images, whole=True)
    return _feature_map(network, images, index, pool, int(stride))


def pool_grid(maps: Array, grid: int, *, blur: float = 0.0) -> Array:
    """The means of maps [n, rows, columns, cells] over equal regions: [n, grid, grid, cells].

    A position on the border of two regions is shared between them, by area. With `blur`, a region
    is a Gaussian about its centre instead, whose deviation is that share of its side.

    >>> pool_grid(jnp.arange(16.0).reshape(1, 4, 4, 1), 2)[0, :, :, 0].tolist()
    [[2.5, 4.5], [10.5, 12.5]]
    """
    require(maps.ndim == 4, f"the maps are {maps.shape}; give [n, rows, columns, cells]")
    require(grid >= 1, f"the grid is {grid}; choose 1 or more")
    require(0 <= blur < np.inf, f"blur is {blur}; choose 0 or more")
    n, rows, columns, cells = maps.shape

    def shares(count: int) -> np.ndarray:
        edges = np.arange(count + 1) * grid / count - np.arange(grid)[:, None]
        parts = np.diff(scipy.special.ndtr((edges - 0.5) / blur) if blur else edges.clip(0, 1))
        return (parts / parts.sum(axis=1, keepdims=True)).astype(np.float32)

    weights = jnp.asarray(np.kron(shares(rows), shares(columns)))
    pooled = matmul(weights[None], jnp.asarray(maps, jnp.float32).reshape(n, -1, cells))
    return pooled.reshape(n, grid, grid, cells)
