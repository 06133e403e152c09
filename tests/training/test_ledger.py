"""Sums that are kept from one iteration to the next, and rows that are skipped."""

import jax
import numpy as np
import pytest

import jfeat
from jfeat.training import labelling, rows, screening, subsets

import reference
from support import KEY, normal

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="a CPU's economy")


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(rows, "batch_rows", lambda d: 512)
    monkeypatch.setattr(screening, "WORTHWHILE", 0)


def fit(x, start, objective, mesh="1x1", **options):
    return jfeat.fit_kmeans(
        KEY, x, len(start), objective=objective, init=start, mesh=mesh, **options
    )


def lloyd(x, centroids, objective, weights, iterations):
    """In float64, with every sum made afresh."""
    x, left = reference.f64(x), []
    for _ in range(iterations):
        left.append(np.average(reference.losses(centroids, x, objective), weights=weights))
        pull = (
            np.eye(len(centroids))[reference.scores(centroids, x, objective).argmax(1)].T * weights
        )
        if objective == "spherical":
            centroids = reference.unit(pull @ reference.unit(x))
        else:
            centroids = pull @ x / pull.sum(1, keepdims=True)
    return centroids, left


@pytest.mark.parametrize("objective", ["spherical", "euclidean"])
def test_kept_sums_equal_fresh_ones(objective, tmp_path):
    x, weights = normal(3001, 5), np.arange(3001) % 3.0
    np.save(tmp_path / "b.npy", np.asfortranarray(x[1700:]))
    found = fit([x[:1700], tmp_path / "b.npy"], x[:9], objective, weights=weights, iterations=12)
    centroids, left = lloyd(x, x[:9], objective, weights, 12)
    np.testing.assert_allclose(found.centroids, centroids, atol=1e-5)
    np.testing.assert_allclose(found.objective, left, rtol=1e-5)


@pytest.mark.parametrize("heavy", [False, True])
def test_a_far_or_heavy_row_leaves_no_trace_in_the_cell_that_it_quits(heavy):
    far = 3.0 if heavy else 1e6
    x = np.float32([*(0.01 * normal(2000)), 0.45 * far, *[0.6 * far] * 50])[:, None]
    weights, start = np.ones(len(x)), np.float32([[0], [far]])
    if heavy:  # it drags its first cell along, yet the other comes nearer
        x[2000], x[2001:], weights[2000:] = 0.4999 * far, 0.501 * far, 1e5
    found = fit(x, start, "euclidean", weights=weights, iterations=5)
    centroids, left = lloyd(x, start, "euclidean", weights, 5)
    assert abs(centroids[0, 0]) < 0.01  # the row did leave
    np.testing.assert_allclose(found.centroids[0], centroids[0], atol=1e-6)
    np.testing.assert_allclose(found.objective[-1], left[-1], rtol=1e-3)


def test_rows_are_skipped_and_a_seed_still_gives_the_same_bits(monkeypatch):
    x, seen, label = normal(12_000, 128), [], subsets.Subset.each
    monkeypatch.setattr(subsets.Subset, "each", lambda *a: (seen.append(a[0].n), label(*a)))
    first, second = (fit(x, x[:200], "spherical", iterations=25) for _ in range(2))
    assert sum(seen) < 0.9 * 2 * 25 * len(x)
    np.testing.assert_array_equal(first.centroids, second.centroids)
    exact = fit(x, x[:200], "spherical", iterations=25, precision="float32")
    assert first.objective[-1] < 1.001 * exact.objective[-1]


@pytest.mark.parametrize("objective", ["spherical", "euclidean"])
def test_a_file_too_large_to_keep_codes_of_gives_the_same_bits(objective, tmp_path, monkeypatch):
    x = normal(3000, 128) + 1
    np.save(tmp_path / "x.npy", x)
    kept = fit(x, x[:100], objective)
    monkeypatch.setattr(labelling, "KEPT_CODES", 0)
    streamed = fit(tmp_path / "x.npy", x[:100], objective)
    assert any(search.startswith("int8") for search in kept.search)
    np.testing.assert_array_equal(kept.centroids, streamed.centroids)


@pytest.mark.parametrize("seed", range(3))
def test_separate_clusters_end_in_the_float32_minimum(seed):
    centres = normal(300, 192, seed=seed)
    x = (
        centres[np.random.default_rng(seed).integers(300, size=6000)]
        + normal(6000, 192, seed=9) / 2
    )
    default, exact = (fit(x, x[:150], "euclidean", precision=p) for p in (None, "float32"))
    assert default.search[-1].startswith("int8")
    np.testing.assert_allclose(default.objective, exact.objective, rtol=2e-4)


@pytest.mark.parametrize("seed", range(3))
def test_clusters_that_show_only_after_some_iterations_end_in_the_float32_minimum(seed):
    rng = np.random.default_rng(seed)
    centres = normal(10, 192, seed=1)[np.arange(150) % 10] + 0.6 * normal(150, 192, seed=2)
    x = centres[rng.integers(150, size=12000)] + normal(12000, 192, seed=3)
    default, exact = (fit(x, x[:150], "euclidean", precision=p) for p in (None, "float32"))
    assert all(search.startswith("int8") for search in default.search)
    np.testing.assert_allclose(default.objective, exact.objective, rtol=2e-5)


@pytest.mark.parametrize("objective", ["spherical", "euclidean"])
def test_tight_clusters_are_searched_in_int8_and_end_where_float64_does(objective):
    x = normal(100, 96, seed=1)[np.arange(8000) % 100] + normal(8000, 96) / 5
    start = np.concatenate([x[:100], x[100:600:100]])  # six share a cluster: too many to list
    found = fit(x, start, objective, iterations=6)
    centroids, left = lloyd(x, start, objective, np.ones(len(x)), 6)
    assert set(found.search) == {"int8, checked in float32"}
    np.testing.assert_allclose(found.centroids, centroids, atol=1e-4)
    np.testing.assert_allclose(found.objective, left, rtol=1e-4)


def test_scattered_rows_of_a_large_file_are_read_in_order(tmp_path):
    file = np.lib.format.open_memmap(tmp_path / "a.npy", "w+", np.float32, (100_000, 1024))
    at = np.array([0, 32_767, 32_768, 70_000, 99_999])
    file[at] = normal(5, 1024)
    file.flush()
    found = rows.rows_of(tmp_path / "a.npy", None, jfeat.make_mesh("1x1")).take(at)
    np.testing.assert_array_equal(found, normal(5, 1024))


@pytest.mark.parametrize("mesh", ["1x1", "2x1"])
def test_rows_from_a_pca_are_searched_on_their_leading_directions(mesh):
    """On one device those are found anew. On two they are first columns."""
    x = normal(6000, 1024) / (1 + np.arange(1024, dtype=np.float32)) ** 0.6
    default, exact = (
        fit(x, x[:1024], "spherical", mesh, iterations=4, precision=p) for p in (None, "float32")
    )
    assert any("leading" in search for search in default.search)
    assert default.objective[-1] < 1.001 * exact.objective[-1]
