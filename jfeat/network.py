"""A stack of layers, each: patches -> normalise -> whiten -> simple cells -> complex cells."""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jfeat import activations, grouping, patches, whitening
from jfeat.activations import Activation
from jfeat.arrays import any_sharding, map_tiles, matmul
from jfeat.devices import on_cpu
from jfeat.errors import InputError, require


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Field:
    """How a layer reads the map below it."""

    size: int
    stride: int
    eps: float  # added to a patch's variance when it is normalised
    power: float = 1.0  # inputs become sign(x) |x|^power first


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Layer:
    """Build one with `make_layer`."""

    field: Field
    whitener: whitening.Whitener
    filters: Array  # [k, m] over whitened inputs: of length 1, or centroids under "triangle"
    groups: grouping.Groups | None
    pooled: Any  # the simple cells that are in any group, in order: the others need no evaluating
    activation: Activation = dataclasses.field(metadata={"static": True})
    threshold: float = dataclasses.field(default=0.0, metadata={"static": True})  # of "relu"

    @property
    def cells(self) -> int:
        """How many simple cells it has."""
        scores = jax.ShapeDtypeStruct((1, len(self.filters)), jnp.float32)
        return jax.eval_shape(activations.whole(self.activation, self.threshold), scores).shape[1]

    @property
    def alone(self) -> Activation | None:
        return activations.alone(self.activation, self.threshold)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Network:
    layers: tuple[Layer, ...] = ()
    crop: int = dataclasses.field(default=32, metadata={"static": True})  # an input's side
    channels: int = dataclasses.field(default=1, metadata={"static": True})

    @property
    def names(self) -> list[str]:
        return [name for index in range(len(self.layers)) for name in self.names_of(index)]

    def names_of(self, index: int) -> list[str]:
        """Of one layer's simple cells and, if it has groups, its complex cells."""
        kinds = ["simple"] + ["complex"] * (self.layers[index].groups is not None)
        return [f"{kind}{index % len(self.layers) + 1}" for kind in kinds]

    def lowest(self, count: int) -> "Network":
        return dataclasses.replace(self, layers=self.layers[:count])

    def stack(self, layer: Layer) -> "Network":
        """This network with one more layer on top."""
        return dataclasses.replace(self, layers=(*self.layers, layer))


def make_layer(
    field: Field,
    whitener: whitening.Whitener,
    filters: Array,
    groups: grouping.Groups | None = None,
    *,
    activation: Activation,
    threshold: float = 0.0,
) -> Layer:
    """Assemble a layer. Its shapes depend on the groups' values, so not under `jit`.

    `activation` is a name, or any function from the filters' products [n, k] to cells [n, cells].
    `threshold` is that of "relu". Without `groups`, the layer above reads the simple cells.
    """
    names = get_args(activations.Name)
    require(
        callable(activation) or activation in names,
        f"activation is {activation!r}; give a function, or choose from {names}",
    )
    require(np.isfinite(threshold), f"threshold is {threshold}; give a finite number")
    threshold = float(threshold) if activation == "relu" else 0.0
    layer = Layer(field, whitener, filters, None, None, activation, threshold)
    if groups is None:
        return layer
    require(not groups.truncated.any(), "some groups were truncated; grow them with a larger width")
    require(
        groups.cells == layer.cells,
        f"the groups are of {groups.cells} cells, and the layer has {layer.cells}; group those",
    )
    members = np.asarray(groups.members)
    pooled = np.unique(members[members >= 0])
    return dataclasses.replace(layer, groups=grouping.trim(groups), pooled=pooled)


def locate(network: Network, layer: str | None) -> tuple[int, bool]:
    """A name's index into `network.layers`, and whether it means the complex cells."""
    require(network.layers, "the network has no layers yet")
    if layer is None:
        return len(network.layers) - 1, False
    if layer not in network.names:
        raise InputError(f"there is no layer {layer!r}; choose from {', '.join(network.names)}")
    return int(re.sub(r"\D", "", layer)) - 1, layer.startswith("complex")


def powered(field: Field, maps: Array) -> Array:
    maps = maps.astype(jnp.float32)
    if field.power == 1:
        return maps
    soft = jnp.abs(maps) + 1e-6  # the small term keeps the gradient finite at 0
    return maps * (jax.lax.rsqrt(soft) if field.power == 0.5 else soft ** (field.power - 1))


def inputs(field: Field, maps: Array) -> Array:
    """A layer's normalised patches: [n, h, w, c] -> [n, positions, d]."""
    x = patches.extract(powered(field, maps), size=field.size, stride=field.stride)
    return whitening.normalize(x, eps=field.eps)


def filters_of(layer: Layer, cells: Any) -> Any:
    """The filters of some simple cells, each with its cell's sign."""
    k = len(layer.filters)
    if layer.activation != "relu":
        return layer.filters[cells]
    return layer.filters[cells % k] * (1 - 2 * (cells >= k))[:, None].astype(layer.filters.dtype)


def needed(layer: Layer, pool: bool) -> Array:
    """The filters behind a layer's complex or simple cells."""
    layer = dataclasses.replace(layer, filters=jnp.asarray(layer.filters))
    return filters_of(layer, layer.pooled) if pool and layer.alone else layer.filters


def cells_from(layer: Layer, pool: bool, scores: Array) -> Array:
    """A layer's complex or simple cells [n, cells], from the `needed` filters' scores [n, k]."""
    activate = activations.whole(layer.activation, layer.threshold)
    if not pool or layer.groups is None:
        return activate(scores)
    members = layer.groups.members
    if not layer.alone:
        return grouping.pool_rows(members, activate(scores).T).T
    members = jnp.where(members < 0, -1, jnp.searchsorted(layer.pooled, members))
    return grouping.pool_rows(members, scores.T, activations.whole(layer.alone, 0)).T


def scores_of(layer: Layer, filters: Array, z: Array) -> Array:
    """[n, k] for whitened rows: products, or under "triangle" negated distances."""
    a = matmul(z, filters.T, filters)
    if layer.activation != "triangle":
        return a
    squares = jnp.square(z).sum(axis=1)[:, None] + jnp.square(filters).sum(axis=1)[None] - 2 * a
    return -jnp.sqrt(jnp.maximum(squares, 1e-12))


def responder(layer: Layer, pool: bool) -> Callable[[Array], Array]:
    """From normalised patches [n, d] to cells, with what all tiles share worked out once."""
    pool = pool and layer.groups is not None
    filters = needed(layer, pool)
    (d, m), k = layer.whitener.matrix.shape, len(filters)
    exact = filters.dtype != jnp.bfloat16  # or whitening would amplify the rounding
    folded = exact and d * k <= m * (d + k) and layer.activation != "triangle"
    filters = matmul(filters, layer.whitener.matrix.T) if folded else filters

    def respond(x: Array) -> Array:
        if folded:
            x = x - layer.whitener.mean[None]
        else:  # without the barrier, XLA transposes this product and makes it several times slower
            x = jax.lax.optimization_barrier(whitening.apply(layer.whitener, x))
        cells_first = pool and layer.alone
        scores = matmul(filters, x.T, filters).T if cells_first else scores_of(layer, filters, x)
        return cells_from(layer, pool, scores)

    return respond


def side_of(network: Network) -> int:
    """The positions along a side of the top layer's map of one crop."""
    side = network.crop
    for layer in network.layers:
        side = patches.positions(side, size=layer.field.size, stride=layer.field.stride)
    return side


def forward(network: Network, images: Array, *, pool_last: bool = True) -> Array:
    """The top layer's map [n, side, side, cells] for images [n, crop, crop, channels]."""
    maps = images.reshape(len(images), network.crop, network.crop, network.channels)
    if not network.layers:
        return maps
    last = len(network.layers) - 1
    steps = [responder(layer, pool_last or i < last) for i, layer in enumerate(network.layers)]
    sides = [side_of(network.lowest(count + 1)) for count in range(last + 1)]

    def in_tile(maps: Array) -> Array:
        for layer, respond, side in zip(network.layers, steps, sides, strict=True):
            x = inputs(layer.field, maps)
            maps = respond(x.reshape(-1, x.shape[2])).reshape(len(x), side, side, -1)
        return maps

    rows = 2**18 // len(steps) ** 2 if not on_cpu() else 256 if last == 0 else 4096
    return map_tiles(in_tile, maps, max(rows // max(sides[0] ** 2, 16), 1))


def input_shape(below: Network, field: Field) -> tuple[int, int]:
    """The patch positions in one crop, and the values in a patch."""
    image = jax.ShapeDtypeStruct((1, below.crop, below.crop, below.channels), jnp.uint8)
    found = jax.eval_shape(lambda net, x: inputs(field, forward(net, x)), below, image)
    return found.shape[1], found.shape[2]


def whitened(network: Network, images: Array, index: int) -> Array:
    """What the filters of `network.layers[index]` see: [n, positions, m]."""
    layer = network.layers[index]
    return whitening.apply(
        layer.whitener, inputs(layer.field, forward(network.lowest(index), images))
    )


@any_sharding
@functools.partial(jax.jit, static_argnames=("index", "pool"))
def _encode(network: Network, images: Array, index: int, pool: bool) -> Array:
    return forward(network.lowest(index + 1), images, pool_last=pool).reshape(len(images), -1)


def check_images(network: Network, images: Any, *, whole: bool = False) -> None:
    """That they are crops or, if `whole`, at least as large as one."""
    side, depth = network.crop, [network.channels] * (network.channels > 1)
    sides = images.shape[1:3]
    fits = len(sides) == 2 and (min(sides) >= side if whole else sides == (side, side))
    shape = ", ".join(map(str, ["n", *(("h", "w") if whole else (side, side)), *depth]))
    remedy = (
        f"give [{shape}], at least {side} pixels a side" if whole else f"resize them to [{shape}]"
    )
    require(
        fits and list(images.shape[3:]) in (depth, [network.channels]) and len(images),
        f"the images are {images.shape}; {remedy}",
    )
    if jnp.issubdtype(images.dtype, jnp.floating) and not isinstance(images, jax.core.Tracer):
        with jax.ensure_compile_time_eval():
            peak = float(np.maximum(images.max(), -images.min()))
        require(np.isfinite(peak), "the images hold NaN or infinity; mend those")
        require(not 0 < peak <= 1, "the images are floats within 0-1; multiply them by 255")


def encode(network: Network, images: Any, layer: str | None = None) -> Array:
    """The responses [n, positions * cells] of `layer`; by default, of the top simple cells.

    Images are [n, crop, crop], or [n, crop, crop, 3] in colour, as uint8 or floats in 0-255.
    Layers are named simple1, complex1, simple2, and so on. The result is differentiable.
    """
    check_images(network, images)
    return _encode(network, images, *locate(network, layer))


def group_sizes(network: Network, layer: str | None = None) -> Array:
    """How many simple cells each cell of `layer` pools; by default, of the top complex cells."""
    index, pool = locate(network, layer)
    found = network.layers[index]
    if found.groups is not None and (pool or layer is None):
        return found.groups.sizes
    return jnp.ones(found.cells, jnp.int32)
