import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jfeat import InputError, whitening

import reference
from support import normal


def test_normalize_matches_the_reference():
    x = normal(5, 3, 64) * 40 + 100
    np.testing.assert_allclose(
        whitening.normalize(x, eps=10), reference.normalize(x, 10), atol=1e-5
    )


@pytest.mark.parametrize("eps", [0.0, 10.0])
def test_constant_patches_become_zeros(eps):
    for x in (np.arange(256, dtype=np.uint8), np.arange(256) / 1.1):
        assert not whitening.normalize(np.repeat(x[:, None], 49, axis=1), eps=eps).any()


def test_an_offset_does_not_disturb_the_covariance():
    x = np.array([[1, 0], [-1, 0], [0, 2], [0, -2]]) + 10_000
    np.testing.assert_allclose(whitening.moments(x).covariance, np.diag([0.5, 2]), atol=1e-6)


@given(st.integers(0, 99))
def test_batches_and_weights_agree_with_numpy(seed):
    x, weights = normal(33, 5, seed=seed) + 300, np.random.default_rng(seed).integers(0, 3, 33)
    weights[:16] *= seed % 2  # a batch may weigh nothing
    parts = [whitening.moments(x[i : i + 16], weights=weights[i : i + 16]) for i in (0, 16, 32)]
    merged = functools.reduce(whitening.merge, parts)
    assert merged.weight == weights.sum()
    np.testing.assert_allclose(merged.mean, np.average(x, 0, weights), rtol=1e-6)
    np.testing.assert_allclose(
        merged.covariance, np.cov(x.T, fweights=weights, bias=True), atol=1e-4
    )


def test_zca_matches_the_reference_and_inverts():
    x = normal(500, 12) @ normal(12, 12, seed=1) + 3
    whitener = whitening.fit(whitening.moments(x), eps=0.1, kind="zca")
    z = whitening.apply(whitener, x)
    np.testing.assert_allclose(z, reference.zca(x, 0.1), atol=1e-3)
    np.testing.assert_allclose(whitening.invert(whitener, z), x, atol=1e-3)


def test_truncated_pca_keeps_the_leading_directions():
    x = normal(4000, 6) * np.array([1, 9, 1, 20, 1, 1], np.float32)
    whitener = whitening.fit(whitening.moments(x), eps=0.0, components=2)
    z = whitening.apply(whitener, x)
    np.testing.assert_allclose(np.cov(z.T, bias=True), np.eye(2), atol=1e-4)
    np.testing.assert_allclose(whitening.invert(whitener, z)[:, [1, 3]], x[:, [1, 3]], atol=0.1)


@pytest.mark.parametrize("n", [1, 3, 200])
@pytest.mark.parametrize("eps", [0.0, 0.1])
def test_missing_rank_stays_bounded(n, eps):
    x = whitening.normalize(normal(n, 16), eps=0.0)
    z = whitening.apply(whitening.fit(whitening.moments(x), eps=eps), x)
    assert np.abs(z).max() < 8


def test_a_huge_covariance_is_refused_before_it_is_made():
    with pytest.raises(InputError, match=r"187,500 dimensions.*GB.*smaller patches"):
        whitening.moments(jnp.zeros((1, 250 * 250 * 3)))


def test_gradients_of_a_flat_patch_are_finite():
    assert np.isfinite(jax.grad(lambda x: whitening.normalize(x, eps=0.0)[0])(jnp.ones(4))).all()
