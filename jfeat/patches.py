"""Crops of images, and patches of crops."""

import einops
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jfeat.errors import require


def positions(side: int, *, size: int, stride: int) -> int:
    """How many patches fit along one side."""
    require(1 <= size <= side, f"the patch size is {size}; choose 1 to {side}, the input's side")
    require(stride >= 1, f"the stride is {stride}; choose 1 or more")
    return (side - size) // stride + 1


def extract(images: Array, *, size: int, stride: int) -> Array:
    """[n, h, w] or [n, h, w, c] -> [n, positions, size * size * c], both in row-major order.

    >>> extract(jnp.arange(8).reshape(1, 2, 4), size=2, stride=2).tolist()
    [[[0, 1, 4, 5], [2, 3, 6, 7]]]
    """
    require(images.ndim in (3, 4), f"images are {images.shape}; give [n, h, w] or [n, h, w, c]")
    x = jnp.asarray(images if images.ndim == 4 else images[..., None])
    down, across = (positions(side, size=size, stride=stride) for side in x.shape[1:3])
    if stride == size:
        x = x[:, : down * size, : across * size]
    else:
        x = x[:, (stride * np.arange(down)[:, None] + np.arange(size)).ravel()]
        x = x[:, :, (stride * np.arange(across)[:, None] + np.arange(size)).ravel()]
    return einops.rearrange(x, "n (i y) (j x) c -> n (i j) (y x c)", y=size, x=size)


def random_box(key: Array, shape: Array, *, size: int) -> Array:
    """A square (top, left, side) anywhere in an image of `shape` (h, w).

    Its side is log-uniform between `size` and the image's short side.
    """
    shape = jnp.asarray(shape, jnp.float32)
    draws = jax.random.uniform(key, (3,), jnp.float32)
    short = shape.min()
    side = jnp.minimum(size * (jnp.maximum(short, 1) / size) ** draws[2], short)
    return jnp.append(draws[:2] * (shape - side), side)


def crop(images: Array, boxes: Array, *, size: int, shapes: Array | None = None) -> Array:
    """Resample one square (top, left, side) [n, 3] of each image to float32 [n, size, size, ...].

    The filter is Pillow's antialiased bilinear one. `shapes` [n, 2] gives the part of each
    padded image that is real.
    """

    def taps(axis: int) -> Array:
        length, step = images.shape[axis + 1], boxes[:, 2, None, None] / size
        pixels = jnp.arange(length, dtype=jnp.float32)[None, None] + 0.5
        centres = (
            boxes[:, axis, None, None]
            + step * (jnp.arange(size, dtype=jnp.float32) + 0.5)[None, :, None]
        )
        end = length if shapes is None else shapes[:, axis, None, None].astype(jnp.float32)
        centres = jnp.clip(centres, 0, end)
        weights = jnp.maximum(1 - jnp.abs(pixels - centres) / jnp.maximum(step, 1), 0)
        return jnp.where(pixels < end, weights, 0)

    down, across = taps(0), taps(1)
    x = jnp.asarray(images, jnp.float32).reshape(*images.shape[:3], -1)
    x = jnp.einsum("nih,nhwc->niwc", down, x, precision=lax.Precision.HIGHEST)
    x = jnp.einsum("njw,niwc->nijc", across, x, precision=lax.Precision.HIGHEST)
    total = down.sum(axis=2)[:, :, None, None] * across.sum(axis=2)[:, None, :, None]
    return (x / jnp.maximum(total, 1e-12)).reshape(len(images), size, size, *images.shape[3:])


def random_crops(key: Array, images: Array, *, size: int) -> Array:
    """One crop of each image, at a random place and scale."""
    keys, shape = jax.random.split(key, len(images)), jnp.array(images.shape[1:3])
    return crop(images, jax.vmap(lambda key: random_box(key, shape, size=size))(keys), size=size)
