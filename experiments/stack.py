"""Both layers, assembled from the pure functions, with `pmap` over the local devices.

    python experiments/stack.py SOURCE... --out RUN [--seed N]
    jfeat probe RUN --patches FILE.npz

Copy this file to change the algorithm. Unlike `jfeat.train`, it holds all of a layer's rows on the
devices and does not resume. docs/results.md has its time and score.
"""

import functools

import einops
import jax
import jax.numpy as jnp
import numpy as np
import tyro
from jax import Array

import jfeat
from jfeat import LayerConfig, Network, grouping, kmeans, network, storage, whitening
from jfeat.cli import Settings, Sources
from jfeat.errors import require
from jfeat.program import program
from jfeat.runs.settings import layer_sizes

BATCH = 512  # crops that a device encodes at once
MOMENT_BATCHES = 128  # are enough for a covariance


def simple_cells(
    key: Array, crops: Array, below: Network, field: network.Field, config: LayerConfig
) -> tuple[whitening.Whitener, Array]:
    """On each device, from its share [batches, BATCH, side, side, channels] of the crops."""

    def patches_of(batch: Array) -> tuple[Array, Array]:
        x = network.inputs(field, network.forward(below, batch))
        varied = jnp.any(x != 0, axis=2) & (jnp.ptp(batch, axis=(1, 2, 3)) > 0)[:, None]
        return x.reshape(-1, x.shape[2]), varied.ravel()  # flat patches would capture filters

    x, weights = jax.lax.map(patches_of, crops[: MOMENT_BATCHES // jax.lax.axis_size("data") or 1])
    moments = whitening.moments(
        jax.lax.collapse(x, 0, 2), weights=weights.ravel(), data_axis="data"
    )
    components = min(config.components or x.shape[2], x.shape[2])
    whitener = whitening.fit(moments, eps=config.whiten_eps, components=components)

    def whitened(batch: Array) -> tuple[Array, Array]:
        x, weights = patches_of(batch)
        return whitening.apply(whitener, x).astype(jnp.bfloat16), weights

    z, weights = (jax.lax.collapse(a, 0, 2) for a in jax.lax.map(whitened, crops))
    start_key, fit_key = jax.random.split(key)
    shared: dict = {"objective": "gain-shape", "weights": weights, "data_axis": "data"}
    if config.init == "gaussian":
        filters = kmeans.init(start_key, config.cells, z.shape[1])
    else:
        filters = kmeans.from_rows(start_key, z, config.cells, **shared)
    options = {"damping": config.damping, "orient": config.activation == "linear"}
    filters, _ = kmeans.lloyd(
        fit_key, filters, z, iterations=config.iterations, **options, **shared
    )
    return whitener, filters


def complex_cells(key: Array, filters: Array, config: LayerConfig) -> grouping.Groups:
    seed_key, select_key = jax.random.split(key)
    signed = config.activation == "linear"
    tau = config.tau or grouping.derive_tau(filters, quantile=config.tau_quantile, signed=signed)
    seeds = jax.random.permutation(seed_key, len(filters))[: config.seeds]
    groups = grouping.grow(filters, seeds, tau=tau, delta=config.delta, signed=signed)
    assert isinstance(config.groups, int)
    limits = {"min_size": config.min_members, "overlap": config.overlap}
    return grouping.select(select_key, grouping.trim(groups), config.groups, **limits)


def add_layer(key: Array, below: Network, images: jfeat.Crops, config: LayerConfig) -> Network:
    devices = jax.local_device_count()
    crops = np.concatenate([batch for batch, _ in images.stream(config.crops)])
    size = min(BATCH, len(crops) // devices)
    crops = crops[: len(crops) // (devices * size) * devices * size]
    crops = einops.rearrange(crops, "(b d n) h w c -> d b n h w c", d=devices, n=size)

    simple_key, complex_key = jax.random.split(key)
    field = network.Field(config.size, config.stride or config.size, config.norm_eps, config.power)
    learn = functools.partial(simple_cells, field=field, config=config)
    copies = jax.pmap(learn, "data", in_axes=(None, 0, None))(simple_key, crops, below)
    whitener, filters = jax.tree.map(lambda a: np.asarray(a)[0], copies)
    groups = complex_cells(complex_key, filters, config)
    layer = network.make_layer(field, whitener, filters, groups, activation=config.activation)
    return below.stack(layer)


def main(sources: Sources, out: str, config: Settings = jfeat.Config()) -> None:
    taken = any(
        (storage.locate(out) / name).exists() for name in ("model.safetensors", "config.json")
    )
    require(not taken, f"{out} holds a run already; choose a new --out")
    for layer in config.layers:
        plain = layer.whiten == "pca" and layer.init != "kmeans++" and layer.selection == "distinct"
        plain &= layer.activation in ("abs", "linear") and isinstance(layer.groups, int)
        require(
            plain and not layer.max_members,
            "this script has only the default kinds of layer; edit it for others",
        )
    layer_sizes(config)
    storage.check_writable(out)
    images, stack = (
        jfeat.Crops(sources, config),
        Network(crop=config.crop, channels=config.channels),
    )
    keys = jax.random.split(jax.random.key(config.seed), len(config.layers))
    for key, layer in zip(keys, config.layers, strict=True):
        stack = add_layer(key, stack, images, layer)
        print(f"Learned {' and '.join(stack.names[-2:])}", flush=True)
    jfeat.save(stack, out)


if __name__ == "__main__":
    with program():
        tyro.cli(main, description=__doc__)
