"""Activations, whole images and descriptors, on networks that are drawn rather than learned."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jfeat
from jfeat import descriptors, maps
from jfeat.inference import cells, encoding
from jfeat.report import probe
from jfeat.runs import model_file

import reference
from support import drawn, four_devices, normal

NETWORKS = {
    "grouped": lambda: drawn(12, 1, (5, 3, "abs", 6), (2, 1, "linear", 2)),
    "relu": lambda: drawn(10, 3, (4, 2, "relu", None), (3, 1, "relu", 3)),
    "triangle": lambda: drawn(9, 1, (3, 2, "triangle", 5), (2, 2, "triangle", None)),
    "function": lambda: drawn(8, 1, (4, 2, jax.nn.softmax, 4)),
}
each_network = pytest.mark.parametrize("network", NETWORKS, indirect=True)


@pytest.fixture
def network(request):
    return NETWORKS[request.param]()


def images(network, n, height=None, width=None):
    shape = n, height or network.crop, width or network.crop, network.channels
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)


@each_network
def test_each_activation_matches_the_reference(network):
    x = images(network, 5)
    expected = reference.encode(network, x)
    assert list(expected) == network.names
    for name, own in expected.items():
        np.testing.assert_allclose(jfeat.encode(network, x, name), own, atol=1e-3)


@each_network
@pytest.mark.parametrize("stride", [None, 5])
def test_a_map_equals_encode_on_each_window(network, stride, monkeypatch):
    monkeypatch.setattr(maps, "TILE", 3)
    x, step = images(network, 2, 26 + (stride or 0), 29), stride or network.layers[0].field.stride
    windows = np.lib.stride_tricks.sliding_window_view(x, (network.crop,) * 2, axis=(1, 2))
    windows = np.moveaxis(windows[:, ::step, ::step], 3, -1)
    assert min(windows.shape[1:3]) > maps.TILE
    found = jfeat.feature_map(network, x, layer=network.names[-1], stride=stride)
    expected = jfeat.encode(network, windows.reshape(-1, *windows.shape[3:]), network.names[-1])
    np.testing.assert_allclose(found, expected.reshape(*windows.shape[:3], -1), atol=1e-3)


def test_a_few_cells_cut_no_patches_and_keep_their_gradient(monkeypatch):
    whole, ran = NETWORKS["grouped"](), []
    few = whole.lowest(1).stack(cells.cut_down(whole.layers[1], np.array([[4, 1]])))
    by_position = maps._by_position
    monkeypatch.setattr(maps, "_by_position", lambda *a: ran.append(1) or by_position(*a))
    x = images(few, 1, 15, 12).astype(np.float32)
    x[:, 9:] = 200  # flat

    def windows(x):
        return jfeat.encode(few, jnp.concatenate([x[:, :12], x[:, 3:]]), "complex2").sum()

    found = jax.value_and_grad(lambda x: jfeat.feature_map(few, x, layer="complex2").sum())(x)
    assert ran
    for a, b in zip(found, jax.value_and_grad(windows)(x), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4 * np.abs(b).max())


def test_memory_follows_the_tile():
    network = drawn(12, 1, (5, 3, "abs", None), (3, 1, "linear", 1))

    def spare(*shape):
        run = jax.jit(lambda x: jfeat.feature_map(network, x, layer="complex2"))
        compiled = run.lower(jax.ShapeDtypeStruct(shape, np.uint8)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert spare(1, 4000, 6000) < 3 * spare(1, 480, 480)


@pytest.mark.parametrize(
    ("shape", "stride", "message"),
    [
        ((1, 11, 40), 1, "at least 12 pixels"),
        ((40, 40), 1, r"\[n, h, w\]"),
        ((1, 40, 40), 0, "1 or"),
    ],
)
def test_bad_input_is_named(shape, stride, message):
    with pytest.raises(jfeat.InputError, match=message):
        jfeat.feature_map(NETWORKS["grouped"](), np.zeros(shape, np.uint8), stride=stride)


@pytest.mark.parametrize(("rows", "columns", "grid"), [(6, 9, 3), (27, 5, 2), (2, 4, 3)])
def test_a_grid_takes_means_by_area(rows, columns, grid):
    x = normal(2, rows, columns, 3)
    np.testing.assert_allclose(maps.pool_grid(x, grid), reference.pool_grid(x, grid), atol=1e-6)


def test_blurred_regions_are_gaussian():
    x = np.eye(60, dtype=np.float32)[None, None]
    bells = np.exp(-0.5 * ((np.arange(60) + 0.5 - np.array([[10], [30], [50]])) / 8) ** 2)
    np.testing.assert_allclose(
        maps.pool_grid(x, 3, blur=0.4)[0, 0], bells / bells.sum(1)[:, None], atol=1e-4
    )


def test_descriptors_of_a_wide_layer_come_in_blocks_and_in_order():
    network = drawn(30, 1, (4, 1, "relu", 3), (25, 1, "abs", None), filters=300)
    x, layers = images(network, 3), ("simple1", "complex1", "simple2")

    def expected(x):
        found = reference.encode(network, x)
        parts = [
            found[name].reshape(3, side, side, -1)
            for name, side in zip(layers, (27, 27, 3), strict=True)
        ]
        return np.sqrt(np.hstack([reference.pool_grid(a, 2).reshape(3, -1) for a in parts]))

    found = descriptors.describe(network, x, layers=layers, grid=2, blur=0, mirror=True)
    np.testing.assert_allclose(found, (expected(x) + expected(x[:, :, ::-1])) / 2, atol=2e-3)


@four_devices
@pytest.mark.parametrize("network", ["relu", "triangle"], indirect=True)
def test_cells_are_shared_out_and_probed_alike(network):
    x, mesh = images(network, 7), jfeat.make_mesh("1x3")
    expected = reference.encode(network, x)
    for name in ("simple1", "complex1" if network.layers[0].groups else "complex2"):
        found = np.vstack(list(encoding.encoded(mesh, network, name, x, np.arange(7))))
        np.testing.assert_allclose(found, expected[name], atol=1e-3)
        members, layer = cells.members_of(network, name), network.layers[int(name[-1]) - 1]
        found = probe.responses_of(layer, encoding.seen_by(network, name, x, mesh), members)
        np.testing.assert_allclose(
            found, expected[name].reshape(7, -1, len(members)).max(1), atol=1e-3
        )


@pytest.mark.parametrize(
    ("network", "version"), [("grouped", 1), ("relu", 2), ("triangle", 2)], indirect=["network"]
)
def test_only_models_with_new_parts_get_the_new_version(network, version, tmp_path):
    jfeat.save(network, tmp_path)
    assert model_file.unpack((tmp_path / model_file.NAME).read_bytes())[1]["version"] == version
    loaded = jfeat.load(tmp_path)
    assert jax.tree.structure(loaded) == jax.tree.structure(network)
    jax.tree.map(np.testing.assert_array_equal, loaded, network)


def test_a_function_cannot_be_saved(tmp_path):
    with pytest.raises(jfeat.InputError, match="holds no code"):
        jfeat.save(NETWORKS["function"](), tmp_path)
