import jax
import numpy as np
import pytest

import jfeat

import reference
from support import scenes


@pytest.fixture(scope="module")
def network(run):
    return jfeat.load(run)


def test_every_layer_matches_the_reference(network):
    images = scenes(300)  # more than a tile
    for name, expected in reference.encode(network, images).items():
        np.testing.assert_allclose(jfeat.encode(network, images, name), expected, atol=2e-3)
    np.testing.assert_array_equal(
        jfeat.encode(network, images), jfeat.encode(network, images.astype(float), "simple2")
    )


def test_gradients_match_finite_differences_and_survive_flat_images(network):
    images, direction = (
        scenes(1).astype(np.float32),
        np.random.default_rng(0).normal(size=(1, 32, 32)),
    )
    gradient = jax.grad(lambda x: jfeat.encode(network, x, "complex2").sum())
    images += 3 * direction[:, ::-1]
    ends = [
        reference.encode(network, images + step * direction)["complex2"].sum()
        for step in (1e-4, -1e-4)
    ]
    assert np.sum(gradient(images) * direction) == pytest.approx(
        (ends[0] - ends[1]) / 2e-4, rel=0.02
    )
    assert np.isfinite(gradient(np.full_like(images, 9))).all()


def test_a_network_is_a_pytree(network):
    found = jax.jit(jfeat.encode, static_argnames="layer")(network, scenes(2), layer="complex1")
    assert found.shape == (2, 16 * len(jfeat.group_sizes(network, "complex1")))


@pytest.mark.parametrize(
    ("images", "layer", "message"),
    [
        (scenes(2) / 255, None, "multiply them by 255"),
        (scenes(2, 28), None, r"resize them to \[n, 32, 32\]"),
        (scenes(2), "simple3", "choose from simple1, complex1"),
    ],
)
def test_bad_input_is_named(network, images, layer, message):
    with pytest.raises(jfeat.InputError, match=message):
        jfeat.encode(network, images, layer)
