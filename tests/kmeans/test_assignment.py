"""Labels are exact for every row, whatever the other rows are like."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P

from jfeat import InputError, kmeans
from jfeat.kernels import portable
from jfeat.kmeans import assignment, operands, search
from jfeat.kmeans.bounds import unknown
from jfeat.kmeans.leading import Frame
from jfeat.kmeans.objectives import canonical
from jfeat.kmeans.plan import make_plan

import awkward
import reference
from support import each_mesh, each_objective, normal, on_mesh


@functools.cache
def labeller(objective, mesh):
    def labels(centroids, x, data_axis, model_axis):
        return kmeans.assign(centroids, x, objective=objective, model_axis=model_axis).labels

    return on_mesh(labels, mesh, (P("model"), P("data")), P("data"))


@functools.cache
def climber(objective, mesh, precision, ranks):
    """Labels, and how many rows each rung searched."""

    def climb(centroids, x, **axes):
        plan = make_plan(objective, 2000, 256, 32, precision=precision, ranks=ranks, **axes)
        book, ones = assignment.dictionary(plan, canonical(centroids, objective)), jnp.ones(len(x))
        rows = operands.prepare_rows(plan, Frame(book.origin), x, ones)
        bounds, searched = search.search(plan, book, rows, unknown(plan, ones))
        return bounds.labels[:ranks].T, searched[None]

    return on_mesh(climb, mesh, (P("model"), P("data")), P("data"))


@each_mesh
@pytest.mark.parametrize(
    ("kind", "d"), [("outliers", 8), ("heavy tails", 8), ("missing values", 8), ("cities", 2)]
)
def test_ordinary_tables(kind, d, mesh):
    x = awkward.rows(kind, 20_000, d)
    for seed in range(3):  # the centroids' order decides the origin
        centroids = awkward.start(x, 128, seed)
        labels = labeller("euclidean", mesh)(centroids, x)
        assert not len(reference.inexact(labels, centroids, x, "euclidean"))
    if mesh == "1x1":
        labels = kmeans.top(centroids, x, 3, objective="euclidean").labels
        assert not len(reference.inexact(labels, centroids, x, "euclidean"))


@pytest.mark.parametrize(
    ("objective", "mesh", "precision", "ranks"),
    [
        ("euclidean", "1x1", "int8", 1),
        ("euclidean", "2x2", "int8", 3),
        ("spherical", "2x2", "int8", 1),
        ("spherical", "1x1", "bfloat16", 2),
        ("gain-shape", "1x1", "int8", 1),
    ],
)
@settings(max_examples=3)
@given(seed=st.integers(0, 999))
def test_every_row_is_exact_from_a_cheap_search(objective, mesh, precision, ranks, seed):
    if mesh != "1x1" and jax.device_count() < 4:
        pytest.skip("needs four devices")
    climbed = {}
    for kind in awkward.KINDS:
        x = awkward.rows(kind, 2000, 32, seed)
        centroids = awkward.start(np.concatenate([x, x[:200] + 1]), 256, seed)
        labels, searched = climber(objective, mesh, precision, ranks)(centroids, x)
        assert not len(reference.inexact(labels, centroids, x, objective)), kind
        climbed[kind] = np.sum(searched, axis=0) / len(x)
    assert climbed["plain"][0] == 1
    assert climbed["plain"][1] < 0.25 * ranks  # the cheap search settles most rows
    assert climbed["outliers"][1] < 0.5 * ranks  # and far ones have no say in the others' bounds
    assert climbed["cities"][-1] > 0.5  # where float32 products fail too


@each_objective
def test_a_large_call_starts_in_int8(objective):
    x, centroids = normal(20_000, 64), normal(1000, 64, seed=1)
    assert make_plan(objective, len(x), *centroids.shape).ladder[0] == "int8"
    labels = kmeans.assign(centroids, x, objective=objective).labels
    assert not len(reference.inexact(labels[::5], centroids, x[::5], objective))


@each_mesh
@each_objective
def test_ties_go_to_the_lowest_index(objective, mesh):
    centroids = np.tile(normal(50, 6), (200, 1))  # more than one block
    assert labeller(objective, mesh)(centroids, normal(100, 6, seed=1)).max() < 50


@pytest.mark.parametrize("m", [2, 40])
def test_rankings_break_ties_by_index(m):
    rng = np.random.default_rng(0)
    centroids, x = rng.integers(-4, 5, (2101, 4)), rng.integers(-4, 5, (600, 4))
    order = np.argsort(-reference.scores(centroids, x, "euclidean"), axis=1, kind="stable")[:, :m]
    np.testing.assert_array_equal(kmeans.top(centroids, x, m, objective="euclidean").labels, order)


@each_mesh
@pytest.mark.parametrize("objective", ["spherical", "gain-shape"])
def test_a_zero_row_has_the_first_label(objective, mesh):
    x, centroids = normal(4, 3) * np.float32([[0], [1], [0], [1]]), normal(6, 3, seed=1) + 3
    labels = np.asarray(labeller(objective, mesh)(centroids, x))
    ranked = kmeans.top(centroids, x, 6, objective=objective).labels
    assert labels.tolist() == ranked[:, 0].tolist()
    assert ranked[2].tolist() == list(range(6))


def test_a_zero_centroid_has_the_cosine_zero_and_padding_never_wins():
    centroids, x = [[0, 0], [1, 0], [0.6, -0.8]], [[0.1, 1], [-1, 0], [0, 0]]
    assert kmeans.assign(centroids, x, objective="spherical").labels.tolist() == [1, 0, 0]
    found = kmeans.assign(np.abs(normal(11, 2)), -np.ones((1, 2)), objective="spherical")
    assert found.scores[0] < -0.7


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
def test_labels_scores_and_rankings_of_float64_rows(objective, offset, scale):
    x, centroids = ((normal(n, 40, seed=n).astype(np.float64) + offset) * scale for n in (500, 90))
    scores = reference.scores(centroids, x, objective)
    found = kmeans.assign(centroids, x, objective=objective)
    np.testing.assert_array_equal(found.labels, scores.argmax(1))
    np.testing.assert_allclose(found.scores, scores.max(1), rtol=1e-5)
    np.testing.assert_array_equal(found.sizes, np.bincount(scores.argmax(1), minlength=90))
    ranked = kmeans.top(centroids, x, 3, objective=objective).labels
    assert np.mean(ranked == np.argsort(-scores, axis=1)[:, :3]) > 0.995


def test_an_offset_that_most_rows_have_costs_the_others_no_digits():
    x = np.concatenate([reference.f64(normal(400, 2)) + 1e12, normal(100, 2, seed=1)])
    labels = kmeans.assign(x[::10], x, objective="euclidean").labels
    np.testing.assert_array_equal(labels, reference.scores(x[::10], x, "euclidean").argmax(1))


def test_scores_are_differentiable():
    x, centroids = normal(30, 5), normal(4, 5, seed=1)
    slope = jax.grad(lambda x: kmeans.assign(centroids, x, objective="euclidean").scores.sum())(x)
    nearest = centroids[reference.scores(centroids, x, "euclidean").argmax(1)]
    np.testing.assert_allclose(slope, 2 * (nearest - x), atol=1e-5)


def test_host_rows_stream_and_a_bad_one_is_named():
    x = normal(9001, 1024)
    labels = kmeans.assign(x[-3:], x, objective="euclidean").labels
    assert (len(labels), labels[-3:].tolist()) == (9001, [0, 1, 2])
    x[8999, 5] = np.nan
    with pytest.raises(InputError, match="row 8999"):
        kmeans.assign(x[:3], x, objective="euclidean")


@pytest.mark.slow
def test_a_memmap_with_more_than_two_billion_values(tmp_path):
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.uint8, (2**23 + 3, 256))
    x[-3:] = np.array([[10], [20], [30]])
    found = kmeans.assign(np.repeat([[0], [10], [20], [30]], 256, axis=1), x, objective="euclidean")
    assert (found.labels[-4:].tolist(), found.sizes.tolist()) == ([0, 1, 2, 3], [2**23, 1, 1, 1])


@pytest.mark.parametrize("objective", ["spherical", "euclidean"])
def test_many_ranks_among_many_centroids(objective):
    centroids, x = np.tile(normal(501, 8), (3, 1)), normal(200, 8, seed=1)  # ties
    assert len(centroids) >= 4 * portable.GROUP * 11  # so only the best groups are sorted
    expected = np.argsort(
        -np.tile(reference.scores(centroids[:501], x, objective), 3), kind="stable"
    )
    np.testing.assert_array_equal(
        kmeans.top(centroids, x, 9, objective=objective).labels, expected[:, :9]
    )
