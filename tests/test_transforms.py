"""The pure functions give the same results under jit, vmap, pmap and shard_map."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jfeat
from jfeat import descriptors, grouping, kmeans, metrics, patches, readout, whitening

from support import KEY, OBJECTIVES, drawn, four_devices, normal, scenes

pytestmark = four_devices


def chain(images):
    """A whole layer, learned and probed."""
    crops = patches.random_crops(KEY, images, size=16)
    x = whitening.normalize(patches.extract(crops, size=4, stride=2), eps=10.0).reshape(-1, 16)
    whitener = whitening.fit(whitening.moments(x), eps=0.1, kind="zca")
    z = whitening.apply(whitener, x)
    filters, info = kmeans.step(
        KEY, kmeans.plus_plus(KEY, z, 12, objective="gain-shape"), z, objective="gain-shape"
    )
    tau = grouping.derive_tau(filters, quantile=0.9, signed=False)
    groups = grouping.select(
        KEY, grouping.grow(filters, jnp.arange(12), tau=tau, delta=1.5, signed=False), 3
    )
    pooled = grouping.pool(groups, jnp.abs(jnp.matmul(z, filters.T, precision="highest")))
    labels = kmeans.assign(filters, z, objective="gain-shape").labels
    curve = metrics.precision_recall(pooled, labels == 0)
    return (
        filters,
        info.objective,
        groups.members,
        metrics.average_precision(pooled, labels == 0),
        curve.recall[-1],
    )


def on_shards(f):
    def one(x):
        return jax.tree.map(lambda a: a[None], f(x[0]))

    return jax.jit(
        jax.shard_map(one, mesh=jfeat.make_mesh("4x1"), in_specs=P("data"), out_specs=P("data"))
    )


TRANSFORMS = pytest.mark.parametrize(
    "transform",
    [lambda f: jax.jit(jax.vmap(f)), jax.pmap, on_shards],
    ids=["vmap", "pmap", "shard_map"],
)


@pytest.mark.parametrize(
    "transform",
    [pytest.param(lambda f: jax.jit(jax.vmap(f)), marks=pytest.mark.slow), jax.pmap, on_shards],
    ids=["vmap", "pmap", "shard_map"],
)
def test_a_whole_layer(transform):
    images = scenes(24).reshape(4, 6, 32, 32)
    found = transform(chain)(images)
    for got, expected in zip(found, jax.jit(chain)(images[2]), strict=True):
        np.testing.assert_allclose(np.asarray(got)[2], expected, atol=2e-3)


@TRANSFORMS
def test_encoding(transform, run):
    network, images = jfeat.load(run), scenes(8)
    found = transform(lambda x: jfeat.encode(network, x, "complex2"))(images.reshape(4, 2, 32, 32))
    np.testing.assert_allclose(
        np.reshape(np.asarray(found), (8, -1)), jfeat.encode(network, images, "complex2"), atol=1e-4
    )


@pytest.mark.parametrize(
    ("objective", "shape"), list(zip(OBJECTIVES, ["2x2", "1x4", "2x2"], strict=True))
)
def test_axis_names_give_the_unsharded_step(objective, shape):
    x, centroids = normal(2200, 1100), normal(12, 1100, seed=1)  # several tiles
    centroids[5] = centroids[1]  # an empty cell, whose donor is on another shard

    def step(centroids, x, **axes):
        labels = kmeans.assign(
            centroids, x, objective=objective, model_axis=axes.get("model_axis")
        ).labels
        return labels, *kmeans.step(KEY, centroids, x, objective=objective, **axes)

    sharded = jax.shard_map(
        lambda c, x: step(c, x, data_axis="data", model_axis="model"),
        mesh=jfeat.make_mesh(shape),
        in_specs=(P("model"), P("data")),
        out_specs=(P("data"), P("model"), P()),
    )
    (labels, moved, info), expected = jax.jit(sharded)(centroids, x), step(centroids, x)
    np.testing.assert_array_equal(labels, expected[0])
    np.testing.assert_allclose(moved, expected[1], atol=1e-5)
    np.testing.assert_array_equal(info.counts, expected[2].counts)
    assert info.reseeded == 1


def test_a_data_axis_under_plain_pmap():
    x, centroids = normal(400, 5) + 7, normal(6, 5, seed=1) + 7

    def learn(x, axis=None):
        return whitening.moments(x, data_axis=axis), kmeans.statistics(
            centroids, x, objective="euclidean", data_axis=axis
        )

    found = jax.pmap(lambda x: learn(x, "i"), "i")(x.reshape(4, 100, 5))
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(np.asarray(a)[3], b, rtol=1e-4, atol=1e-4),
        found,
        learn(x),
    )


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_arrays_sharded_over_explicit_axes(transform, run):
    network, x, images = jfeat.load(run), normal(400, 5), scenes(8)

    def everything(x, images):
        options = {"objective": "euclidean"}
        start = kmeans.from_rows(KEY, x, 6, **options)
        return (
            kmeans.step(KEY, start, x, **options),
            kmeans.lloyd(KEY, start, x, iterations=2, **options),
            kmeans.assign(start, x, **options),
            whitening.moments(whitening.normalize(x, eps=0.1)),
            jfeat.encode(network, images, "complex2"),
        )

    sharded = jax.device_put((x, images), NamedSharding(jax.make_mesh((4,), ("rows",)), P("rows")))
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(np.asarray(a), b, rtol=1e-4, atol=1e-4),
        transform(everything)(*sharded),
        everything(x, images),
    )


def test_maps_links_and_readouts_on_shards():
    network, images = drawn(8, 1, (4, 2, "relu", 3), (3, 1, "abs", None)), scenes(48, 12)

    def use(images):
        rows = descriptors.describe(network, images[:, :8, :8], mirror=True)
        found, _ = readout.fit(KEY, rows, jnp.arange(12) % 2, classes=2, penalty=1.0)
        near = grouping.neighbours(rows, 6, signed=True)
        groups = grouping.grow(rows, jnp.arange(12), tau=0.4, delta=0.5, signed=True, near=near)
        chosen = readout.fit(KEY, rows, jnp.arange(12) % 2, classes=2)[1].penalty
        return jfeat.feature_map(network, images), found.weights, groups.members, chosen

    found = on_shards(use)(images.reshape(4, 12, 12, 12))
    for own, expected in zip(found, use(images[36:]), strict=True):
        np.testing.assert_allclose(own[3], expected, atol=2e-3)
