"""Learning one layer, on top of any number of others."""

import functools
import time
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jfeat import whitening
from jfeat.clustering import starts
from jfeat.clustering.passes import Passes
from jfeat.clustering.ways import Learner
from jfeat.config import LayerConfig
from jfeat.data.crops import Crops
from jfeat.errors import require
from jfeat.network import Field, Layer, Network, filters_of, input_shape, make_layer
from jfeat.parallel import mesh as meshes
from jfeat.runs.checkpoints import Partial
from jfeat.training import complex_cells
from jfeat.training.features import Features, moments_of

CPU_CACHE_BYTES = 2**30
MOMENT_CROPS = 32  # for each dimension to be whitened, and 65,536 at least


State = TypeVar("State", Partial, Network)


def field_of(config: LayerConfig) -> Field:
    return Field(config.size, config.stride or config.size, config.norm_eps, config.power)


def default_cache_bytes(crops: Crops) -> int:
    """Room for whitened rows on each device."""
    if meshes.is_cpu(crops.mesh):
        return CPU_CACHE_BYTES // len(crops.mesh.local_devices)
    return (meshes.device_bytes(crops.mesh) - crops.device_bytes) // 2


def moment_crops(config: LayerConfig, d: int) -> int:
    return min(config.crops, max(MOMENT_CROPS * d, 2**16))


def fit_whitener(crops: Crops, below: Network, config: LayerConfig) -> whitening.Whitener:
    name = f"simple{len(below.layers) + 1}"
    _, d = input_shape(below, field_of(config))
    rows = Features(crops, below, field_of(config), moment_crops(config, d))
    with crops.monitor.stage(f"{name} whitening", rows.batches) as tick:
        moments = moments_of(rows, tick)
    require(
        moments.weight > 0, f"every patch under {name} is flat; train on images with some contrast"
    )
    if config.whiten == "none":
        return whitening.Whitener(moments.mean, jnp.eye(d), jnp.eye(d))
    components = min(config.components or d, d)
    return whitening.fit(moments, eps=config.whiten_eps, components=components, kind=config.whiten)


def fit_layer(
    key: Array,
    crops: Crops,
    config: LayerConfig,
    below: Network | None = None,
    *,
    cache_bytes: int | None = None,
    resume: Partial | None = None,
    record: Callable[[dict[str, Any], Partial | Network], object] = lambda figures, state: None,
) -> Layer:
    """Whiten the patches of `below`'s output, cluster them, and group the filters.

    After each stage and iteration, `record` gets its figures and a state that `resume` takes;
    after the last, it gets the network with the new layer on top.
    """
    below = below or Network(crop=crops.size, channels=crops.channels)
    number, mesh, clock = len(below.layers) + 1, crops.mesh, time.perf_counter()
    name = f"simple{number}"
    start_key, learn_key, group_key = jax.random.split(key, 3)

    def done(stage: str, state: State, **figures: Any) -> State:
        nonlocal clock
        jax.block_until_ready(state)
        seconds = round(time.perf_counter() - clock, 3)
        record({"layer": number, "stage": stage, "seconds": seconds, **figures}, state)
        clock = time.perf_counter()
        return state

    state = resume or done("whitening", Partial(fit_whitener(crops, below, config)))
    cache_bytes = default_cache_bytes(crops) if cache_bytes is None else cache_bytes
    rows = Features(crops, below, field_of(config), config.crops, state.whitener, cache_bytes)
    if state.filters is None:
        filters = starts.seed(start_key, rows, config.cells, config.objective, config.init)
        state = done("start", state._replace(filters=filters))
    how = Learner(config.objective, damping=config.damping, orient=config.activation == "linear")
    left = range(state.iterations, config.iterations)
    pieces = config.iterations * rows.batches, left.start * rows.batches
    with crops.monitor.stage(f"{name} K-means", *pieces) as tick:
        passes = Passes(learn_key, rows, state.filters, how, config.iterations)
        if state.memory:
            passes.recall(state.memory)
        for count, (info, search, searched) in enumerate(passes.run(left, tick), left.start + 1):
            memory = passes.memory if count < config.iterations else None
            state = done(
                "kmeans",
                Partial(state.whitener, passes.shares, count, memory),
                iteration=count,
                objective=float(info.objective),
                empty=int(np.sum(info.counts == 0)),
                search=search,
                searched=round(searched, 4),
            )
    del rows, passes
    whitener, filters = meshes.to_host(mesh, (state.whitener, state.filters))
    del state
    parts = field_of(config), whitener, filters
    make = functools.partial(make_layer, activation=config.activation, threshold=config.threshold)
    layer = make(*parts)
    if config.groups is None:
        done("layer", below.stack(layer))
        return layer
    with crops.monitor.stage(f"complex{number} grouping", 1):
        signed = filters_of(layer, np.arange(layer.cells))
        groups, figures = complex_cells.fit_groups(
            group_key, mesh, signed, config, f"complex{number}"
        )
    layer = make(*parts, jax.device_get(groups))
    done("grouping", below.stack(layer), **figures)
    return layer
