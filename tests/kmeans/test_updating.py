import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jfeat import kmeans

import reference
from support import KEY, each_objective, normal


@each_objective
@given(seed=st.integers(0, 999), damping=st.sampled_from([0.0, 3.0]))
def test_one_step_equals_the_reference(objective, seed, damping):
    x, weights = normal(400, 7, seed=seed), np.abs(normal(400, seed=seed + 1))
    moved, info = kmeans.step(KEY, x[:9], x, objective=objective, weights=weights, damping=damping)
    expected, labels = reference.step(x[:9], x, objective, weights, damping)
    np.testing.assert_allclose(moved, expected, atol=1e-5)
    np.testing.assert_array_equal(info.counts, np.bincount(labels))
    assert info.objective == pytest.approx(
        np.average(reference.losses(x[:9], x, objective), weights=weights), rel=1e-5
    )


@each_objective
def test_weights_equal_repeats_and_statistics_merge(objective):
    x, repeats = normal(60, 4), np.arange(60) % 3
    weighted = kmeans.statistics(x[:5], x, objective=objective, weights=repeats)
    halves = [
        kmeans.statistics(x[:5], half, objective=objective)
        for half in np.split(np.repeat(x, repeats, 0), 2)
    ]
    for name in ("sums", "mass", "loss"):
        np.testing.assert_allclose(
            getattr(weighted, name), getattr(kmeans.merge(*halves), name), atol=1e-4
        )


def test_twenty_million_rows_count_exactly():
    moved, info = kmeans.step(
        KEY, jnp.zeros((1, 1)), jnp.ones((20_000_000, 1)), objective="euclidean"
    )
    assert (info.counts[0], info.counts.dtype, moved[0, 0]) == (20_000_000, jnp.int32, 1)


def test_filters_are_turned_towards_their_rows():
    x = normal(200, 3) * 0.1 + np.float32([1, 0, 0])
    assert kmeans.step(KEY, -x[:1], x, objective="gain-shape")[0][0, 0] < -0.9
    assert kmeans.step(KEY, -x[:1], x, objective="gain-shape", orient=True)[0][0, 0] > 0.9


@each_objective
def test_empty_cells_come_back_even_in_a_narrow_cone(objective):
    x, centroids = normal(500, 30) + 50, kmeans.init(KEY, 10, 30)
    for i in range(6):
        centroids, info = kmeans.step(jax.random.key(i), centroids, x, objective=objective)
    assert info.counts.min() > 0
