"""How a cell's response changes as an object moves, grows and turns; and what it likes best."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.scipy.ndimage import map_coordinates

from jfeat import metrics, whitening
from jfeat.errors import require
from jfeat.grouping import Groups
from jfeat.inference.cells import cut_down, members_of
from jfeat.network import Layer, Network, cells_from, locate, needed, scores_of, whitened
from jfeat.report.probe import responses_of
from jfeat.report.probe_set import FILL, Pictures

STEPS = {
    "horizontal shift (pixels)": np.arange(-14.0, 15),
    "vertical shift (pixels)": np.arange(-14.0, 15),
    "zoom (octaves)": np.linspace(-1.2, 1.2, 25),
    "rotation (degrees)": np.linspace(-60, 60, 17),
}


@jax.jit
def _turn(canvas: Array, shapes: Array, degrees: float) -> Array:
    def one(picture: Array, shape: Array) -> Array:
        centre, angle = (shape - 1) / 2, jnp.radians(degrees)
        y, x = (
            grid - c
            for grid, c in zip(jnp.indices(picture.shape[:2], jnp.float32), centre, strict=True)
        )
        turned = (y * jnp.cos(angle) + x * jnp.sin(angle), x * jnp.cos(angle) - y * jnp.sin(angle))
        at = [jnp.clip(t + c, 0, 2 * c) for t, c in zip(turned, centre, strict=True)]
        return jax.vmap(lambda plane: map_coordinates(plane, at, order=1), 2, 2)(picture)

    return jax.vmap(one)(canvas.astype(jnp.float32), shapes)


def moved(pictures: Pictures, which: np.ndarray, fill: float = FILL) -> dict[str, np.ndarray]:
    """For each of `STEPS`, patches [steps, pictures, side, side, channels] of the objects."""
    across, down, octaves, angles = STEPS.values()
    boxes = [
        [pictures.framed(fill, shift=(0, step / pictures.size)) for step in across],
        [pictures.framed(fill, shift=(step / pictures.size, 0)) for step in down],
        [pictures.framed(fill, zoom=2**step) for step in octaves],
    ]
    turned = [
        pictures.cut([pictures.framed(fill)], which, functools.partial(_turn, degrees=a))
        for a in angles
    ]
    return dict(
        zip(STEPS, [*(pictures.cut(b, which) for b in boxes), np.concatenate(turned)], strict=True)
    )


def half_width(steps: np.ndarray, response: np.ndarray) -> float:
    """The unbroken range about the peak in which `response` keeps half of it, interpolated."""
    fine = np.linspace(steps[0], steps[-1], 200 * (len(steps) - 1) + 1)
    curve = np.interp(fine, steps, response)
    low, peak = np.flatnonzero(curve < curve.max() / 2), curve.argmax()
    if curve.max() <= 0:
        return 0.0
    return float(
        fine[low[low > peak].min(initial=len(fine) - 1)] - fine[low[low < peak].max(initial=0)]
    )


def curves(
    cells: Callable[[np.ndarray], np.ndarray], objects: dict[str, np.ndarray], clutter: np.ndarray
) -> list[dict[str, Any]]:
    """For each column of `cells(patches)`: its mean response above that to clutter, and its
    average precision against the clutter, at every step."""
    background = cells(clutter)
    found: list[dict[str, Any]] = [{} for _ in background.T]
    for name, series in objects.items():
        responses = cells(np.concatenate(series)).reshape(*series.shape[:2], -1)
        labels = np.arange(series.shape[1] + len(clutter)) < series.shape[1]
        scores = np.stack(
            [metrics.average_precision(np.vstack([step, background]), labels) for step in responses]
        )
        above = responses.mean(axis=1) - background.mean(axis=0)
        for cell, entry in enumerate(found):
            entry[name] = {
                "response": above[:, cell].tolist(),
                "average_precision": scores[:, cell].tolist(),
                "half_width": half_width(STEPS[name], above[:, cell]),
            }
    return found


def random_groups(layer: Layer, seed: int = 0) -> Groups:
    """Groups of the same sizes as the layer's, with members drawn at random: a control."""
    assert layer.groups
    rng, members = np.random.default_rng(seed), np.asarray(layer.groups.members)
    drawn = np.stack(
        [rng.choice(layer.groups.cells, members.shape[1], replace=False) for _ in members]
    )
    return dataclasses.replace(layer.groups, members=jnp.where(members < 0, -1, drawn))


def shift_tolerance(network: Network, images: np.ndarray, most: int = 3) -> dict[str, list[float]]:
    """How first-layer groups, random groups and single filters hold up as a patch moves.

    For shifts of 0 to `most` pixels in each direction, this is the share of a cell's response
    above its mean that is left on its best 1% of patches, averaged over cells.
    """
    layer = network.layers[0]
    size, middle = layer.field.size, (network.crop - layer.field.size) // 2
    require(most <= middle, f"patches of {size} pixels cannot move {most} within a crop")
    one = Network((layer,), size, network.channels)
    see = jax.jit(lambda window: whitened(one, window, 0))

    def left(members: Array) -> list[float]:
        def at(down: int, across: int) -> np.ndarray:
            window = images[:, middle + down :, middle + across :][:, :size, :size]
            return responses_of(layer, see(window), np.asarray(members))

        still = at(0, 0)
        best, mean = still >= np.quantile(still, 0.99, axis=0), still.mean(axis=0)
        moves = [
            [at(s * y, s * x) for y, x in ((0, 1), (0, -1), (1, 0), (-1, 0))]
            for s in range(most + 1)
        ]
        above = np.mean(moves, axis=1).mean(axis=1, where=best) - mean
        return (above / above[0]).mean(axis=1).tolist()

    require(layer.groups, "the first layer has no groups to compare; train it with some")
    assert layer.groups
    members = layer.groups.members
    kinds = {
        "groups": members,
        "random groups": random_groups(layer).members,
        "single filters": members[:, :1],
    }
    return {kind: left(own) for kind, own in kinds.items()}


@functools.partial(jax.jit, static_argnames=("index", "steps"))
def _ascend(network: Network, index: int, start: Array, steps: int) -> Array:
    """From each image, for the group of the same number."""
    layer, side = network.layers[index], network.crop

    def picture(z: Array) -> Array:  # smooth and of fixed contrast, or the optimum is noise
        z = jax.image.resize(z, (len(z), side, side, network.channels), "cubic")
        return 128 + 40 * whitening.normalize(z.reshape(len(z), -1), eps=1e-6).reshape(z.shape)

    def loss(z: Array) -> Array:
        seen = whitened(network, picture(z), index)
        middle = seen[:, seen.shape[1] // 2]
        return -jnp.trace(cells_from(layer, True, scores_of(layer, needed(layer, True), middle)))

    optimiser = optax.adam(optax.cosine_decay_schedule(0.1, steps))

    def step(carry: tuple[Any, Any], _: None) -> tuple[tuple[Any, Any], None]:
        z, state = carry
        updates, state = optimiser.update(jax.grad(loss)(z), state)
        return (optax.apply_updates(z, updates), state), None

    z = jax.image.resize(
        start, (len(start), side * 3 // 4, side * 3 // 4, network.channels), "linear"
    )
    z = whitening.normalize(z.reshape(len(z), -1), eps=1e-6).reshape(z.shape)
    return picture(jax.lax.scan(step, (z, optimiser.init(z)), length=steps)[0][0]).clip(0, 255)


def preferred_stimuli(
    network: Network, layer: str, cells: Any, start: np.ndarray | None = None, steps: int = 100
) -> np.ndarray:
    """An image [cells, side, side, channels] that drives each cell hard, by gradient ascent.

    The ascent starts from noise, or from the images `start`. Cells pool |a|, so from noise each
    patch finds its own polarity; a start such as the mean of the top stimuli settles that.
    """
    members = members_of(network, layer)[np.asarray(cells)]
    shape = (len(members), network.crop, network.crop, network.channels)
    start = (
        np.random.default_rng(0).normal(size=shape) if start is None else np.reshape(start, shape)
    )
    index = locate(network, layer)[0]
    few = network.lowest(index).stack(cut_down(network.layers[index], members))
    return np.asarray(_ascend(few, index, start.astype(np.float32), steps))
