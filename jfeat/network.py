"""A stack of layers, each: patches -> normalise -> whiten -> simple cells -> complex cells."""

import dataclasses
import functools
import re
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jfeat import grouping, patches, whitening
from jfeat.arrays import any_sharding, map_tiles, matmul
from jfeat.devices import on_cpu
from jfeat.errors import InputError, require

Activation = Literal["abs", "linear"]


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
    filters: Array  # [k, m] of length 1, over whitened inputs
    groups: grouping.Groups
    pooled: Any  # the filters that are in any group, in order: the others need no evaluating
    activation: Activation = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Network:
    layers: tuple[Layer, ...] = ()
    crop: int = dataclasses.field(default=32, metadata={"static": True})  # an input's side
    channels: int = dataclasses.field(default=1, metadata={"static": True})

    @property
    def names(self) -> list[str]:
        return [f"{kind}{i + 1}" for i in range(len(self.layers)) for kind in ("simple", "complex")]

    def lowest(self, count: int) -> "Network":
        return dataclasses.replace(self, layers=self.layers[:count])

    def stack(self, layer: Layer) -> "Network":
        """This network with one more layer on top."""
        return dataclasses.replace(self, layers=(*self.layers, layer))


def make_layer(
    field: Field,
    whitener: whitening.Whitener,
    filters: Array,
    groups: grouping.Groups,
    *,
    activation: Activation,
) -> Layer:
    """Assemble a layer. Its shapes depend on the groups' values, so not under `jit`."""
    require(
        activation in ("abs", "linear"), f"activation is {activation!r}; choose 'abs' or 'linear'"
    )
    require(not groups.truncated.any(), "some groups were truncated; grow them with a larger width")
    members = np.asarray(groups.members)
    return Layer(
        field,
        whitener,
        filters,
        grouping.trim(groups),
        np.unique(members[members >= 0]),
        activation,
    )


def locate(network: Network, layer: str | None) -> tuple[int, bool]:
    """A name's index into `network.layers`, and whether it means the complex cells."""
    require(network.layers, "the network has no layers yet")
    if layer is None:
        return len(network.layers) - 1, False
    if layer not in network.names:
        raise InputError(f"there is no layer {layer!r}; choose from {', '.join(network.names)}")
    return int(re.sub(r"\D", "", layer)) - 1, layer.startswith("complex")


def inputs(field: Field, maps: Array) -> Array:
    """A layer's normalised patches: [n, h, w, c] -> [n, positions, d]."""
    maps = maps.astype(jnp.float32)
    if field.power != 1:  # the small term keeps the gradient finite at 0
        soft = jnp.abs(maps) + 1e-6
        maps = maps * (jax.lax.rsqrt(soft) if field.power == 0.5 else soft ** (field.power - 1))
    return whitening.normalize(
        patches.extract(maps, size=field.size, stride=field.stride), eps=field.eps
    )


def activate(layer: Layer, a: Array) -> Array:
    return jnp.abs(a) if layer.activation == "abs" else a


def _responder(layer: Layer, pool: bool) -> Any:
    """A function from the map below to this layer's, with what all tiles share worked out once."""
    filters = jnp.asarray(layer.filters)
    filters = filters[layer.pooled] if pool else filters
    (d, m), k = layer.whitener.matrix.shape, len(filters)
    folded = d * k <= m * (d + k)
    filters = matmul(filters, layer.whitener.matrix.T) if folded else filters
    members = layer.groups.members
    members = jnp.where(members < 0, -1, jnp.searchsorted(layer.pooled, members))

    def respond(maps: Array) -> Array:
        x = inputs(layer.field, maps).reshape(-1, d)
        if folded:
            x = x - layer.whitener.mean[None]
        else:  # without the barrier, XLA transposes this product and makes it several times slower
            x = jax.lax.optimization_barrier(whitening.apply(layer.whitener, x))
        if pool:
            a = grouping.pool_rows(members, matmul(filters, x.T), lambda a: activate(layer, a)).T
        else:
            a = activate(layer, matmul(x, filters.T))
        side = patches.positions(maps.shape[1], size=layer.field.size, stride=layer.field.stride)
        return a.reshape(len(maps), side, side, -1)

    return respond


def forward(network: Network, images: Array, *, pool_last: bool = True) -> Array:
    """The top layer's map [n, side, side, cells] for images [n, crop, crop, channels]."""
    maps = images.reshape(len(images), network.crop, network.crop, network.channels)
    if not network.layers:
        return maps
    last = len(network.layers) - 1
    steps = [_responder(layer, pool_last or i < last) for i, layer in enumerate(network.layers)]
    most = 2**14 // len(network.layers) ** 2 if not on_cpu() else 16 if last == 0 else 256
    return map_tiles(lambda x: functools.reduce(lambda x, step: step(x), steps, x), maps, most)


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


def check_images(network: Network, images: Any) -> None:
    side = network.crop
    shapes = (
        [(side, side), (side, side, 1)]
        if network.channels == 1
        else [(side, side, network.channels)]
    )
    require(
        images.shape[1:] in shapes and len(images),
        f"the images are {images.shape}; resize them to [n, {', '.join(map(str, shapes[0]))}]",
    )
    if jnp.issubdtype(images.dtype, jnp.floating) and not isinstance(images, jax.core.Tracer):
        with jax.ensure_compile_time_eval():
            peak = float(abs(images).max())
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
    return found.groups.sizes if pool or layer is None else jnp.ones(len(found.filters), jnp.int32)
