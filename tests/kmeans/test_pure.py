import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jfeat import InputError, kmeans

import reference
from support import KEY, OBJECTIVES, normal

each_objective = pytest.mark.parametrize("objective", OBJECTIVES)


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


@pytest.mark.parametrize("objective", ["gain-shape", "spherical"])
def test_zero_rows_neither_seed_nor_capture(objective):
    x = np.concatenate([np.zeros((200, 4), np.float32), normal(20, 4)])
    for start in (kmeans.from_rows, kmeans.plus_plus):
        centroids = start(KEY, x, 5, objective=objective)
        np.testing.assert_allclose(np.linalg.norm(centroids, axis=1), 1, atol=1e-6)
    assert kmeans.statistics(centroids, x, objective=objective).counts.sum() == 20


@each_objective
def test_empty_cells_come_back_even_in_a_narrow_cone(objective):
    x, centroids = normal(500, 30) + 50, kmeans.init(KEY, 10, 30)
    for i in range(6):
        centroids, info = kmeans.step(jax.random.key(i), centroids, x, objective=objective)
    assert info.counts.min() > 0


@pytest.mark.parametrize("rounds", [10, 64])
def test_plus_plus_finds_separate_clusters(rounds):
    x = np.repeat(normal(40, 16) * 30, 25, axis=0) + normal(1000, 16, seed=1)
    seeds = kmeans.plus_plus(KEY, x, 40, objective="euclidean", rounds=rounds)
    assert len(set(reference.scores(x[::25], seeds, "euclidean").argmax(1))) >= (
        40 if rounds == 64 else 37
    )


def test_padding_never_wins():
    found = kmeans.assign([[1, 0], [0, 1], [0.6, 0.8]], [[-0.6, -0.8]], objective="spherical")
    assert (found.labels[0], found.scores[0]) == (0, pytest.approx(-0.6))


@each_objective
def test_ties_go_to_the_lowest_index(objective):
    centroids = np.tile(normal(50, 6), (200, 1))  # more than one block
    assert kmeans.assign(centroids, normal(100, 6, seed=1), objective=objective).labels.max() < 50


@pytest.mark.parametrize(
    ("objective", "offset", "scale"),
    [
        ("euclidean", 1e4, 1),
        ("euclidean", 1e12, 1),
        ("spherical", 300, 1),
        ("spherical", 0, 1e25),
        ("spherical", 0, 1e-25),
        ("gain-shape", 0, 1),
    ],
)
def test_labels_and_rankings_are_exact_on_awkward_rows(objective, offset, scale):
    x, centroids = ((normal(n, 40, seed=n).astype(np.float64) + offset) * scale for n in (500, 90))
    scores = reference.scores(centroids, x, objective)
    found, ranked = (
        kmeans.assign(centroids, x, objective=objective),
        kmeans.top(centroids, x, 3, objective=objective),
    )
    np.testing.assert_array_equal(found.labels, scores.argmax(1))
    np.testing.assert_allclose(found.scores, scores.max(1), rtol=1e-5)
    np.testing.assert_array_equal(found.sizes, np.bincount(scores.argmax(1), minlength=90))
    assert np.mean(ranked.labels == np.argsort(-scores, axis=1)[:, :3]) > 0.995


def test_the_top_two_of_many_centroids_break_ties_by_index():
    rng = np.random.default_rng(0)
    centroids, x = rng.integers(-4, 5, (2101, 4)), rng.integers(-4, 5, (600, 4))
    order = np.argsort(-reference.scores(centroids, x, "euclidean"), axis=1, kind="stable")[:, :2]
    assert order.max() >= 2048  # the ragged end is in play
    np.testing.assert_array_equal(kmeans.top(centroids, x, 2, objective="euclidean").labels, order)


def test_a_zero_centroid_has_the_cosine_zero():
    found = kmeans.assign([[0, 0], [1, 0]], [[0.1, 1], [-1, 0], [0, 0]], objective="spherical")
    assert found.labels.tolist() == [1, 0, 0]


def test_host_rows_stream_and_a_bad_one_is_named():
    x = normal(9001, 1024)
    labels = kmeans.assign(x[-3:], x, objective="euclidean").labels
    assert (len(labels), labels[-3:].tolist()) == (9001, [0, 1, 2])
    x[8999, 5] = np.nan
    with pytest.raises(InputError, match="row 8999"):
        kmeans.assign(x[:3], x, objective="spherical")


@pytest.mark.slow
def test_a_memmap_with_more_than_two_billion_values(tmp_path):
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.uint8, (2**23 + 3, 256))
    x[-3:] = np.array([[10], [20], [30]])
    found = kmeans.assign(np.repeat([[0], [10], [20], [30]], 256, axis=1), x, objective="euclidean")
    assert (found.labels[-4:].tolist(), found.sizes.tolist()) == ([0, 1, 2, 3], [2**23, 1, 1, 1])
