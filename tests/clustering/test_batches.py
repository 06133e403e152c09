"""Rows that come in several batches, from memory or files, on any mesh."""

import numpy as np
import pytest

import jfeat
from jfeat import kmeans
from jfeat.clustering import ways
from jfeat.clustering.labels import labelled
from jfeat.data import buffers, rows

import awkward
import reference
from support import KEY, each_mesh, normal


@pytest.fixture(autouse=True)
def small_batches(monkeypatch, shortcuts):
    monkeypatch.setattr(rows, "batch_rows", lambda d: 1024)


def fit(x, start, objective, mesh="1x1", **options):
    return jfeat.fit_kmeans(
        KEY, x, len(start), objective=objective, init=start, mesh=mesh, **options
    )


@pytest.mark.parametrize("remembering", [2**26, 0])
def test_kept_sums_equal_fresh_ones(remembering, tmp_path, monkeypatch):
    monkeypatch.setattr(ways, "REMEMBERING", remembering)
    x, weights = normal(3001, 5), np.arange(3001) % 3.0
    np.save(tmp_path / "b.npy", np.asfortranarray(x[1700:]))
    found = fit([x[:1700], tmp_path / "b.npy"], x[:9], "spherical", weights=weights, iterations=12)
    centroids, left = reference.lloyd(x[:9], x, "spherical", 12, weights)
    np.testing.assert_allclose(found.centroids, centroids, atol=1e-5)
    np.testing.assert_allclose(found.objective, left, rtol=1e-5)
    assert remembering or set(found.search) == {"float32"}


@each_mesh
@pytest.mark.parametrize("kind", ["overlapping", "nested", "outliers", "quiet columns"])
def test_a_fit_skips_rows_and_follows_float64(kind, mesh):
    x = awkward.rows(kind, 8001, 32)
    start = awkward.start(x, 513)
    found = fit(x, start, "euclidean", mesh)
    assert (found.search[0], found.search[-1]) == ("int8", "shortlist")
    assert found.objective[-1] < 1.001 * reference.lloyd(start, x, "euclidean", 10)[1][-1]


def test_a_file_too_large_to_keep_codes_of_gives_the_same_bits(tmp_path, monkeypatch):
    x = awkward.rows("overlapping", 8001, 32)
    np.save(tmp_path / "x.npy", x)
    kept = fit(x, x[:513], "euclidean")
    monkeypatch.setattr(rows, "SPARE_BYTES", 0)
    streamed = fit(tmp_path / "x.npy", x[:513], "euclidean")
    np.testing.assert_array_equal(kept.centroids, streamed.centroids)


@each_mesh
def test_mini_batches_end_where_they_do_in_float32(mesh):
    x = awkward.rows("overlapping", 8000, 32)
    cheap, plain = (
        fit(x, x[:257], "euclidean", mesh, batch_size=2000, iterations=4, precision=precision)
        for precision in (None, "float32")
    )
    assert set(cheap.search) == {"int8"}
    np.testing.assert_allclose(cheap.objective, plain.objective, rtol=1e-3)


@each_mesh
def test_labels_come_once_each_and_in_order(mesh):
    x, centroids = normal(2500, 5), normal(7, 5, seed=1)
    parts = rows.rows_of([x[:1100], x[1100:]], None, jfeat.make_mesh(mesh))
    found = [batch["top_labels"] for batch in labelled(parts, centroids, "spherical", 2)]
    assert len(found) > 1
    expected = kmeans.top(centroids, x, 2, objective="spherical").labels
    np.testing.assert_array_equal(np.concatenate(found), expected)


def test_a_shift_costs_no_row_its_label():
    x = np.concatenate([reference.f64(normal(400, 2)) + 1e12, normal(100, 2, seed=1)])
    shifted = rows.rows_of(x, None, jfeat.make_mesh("1x1"))
    shifted.shift = np.full(2, 1e12)
    (found,) = labelled(shifted, x[::10], "euclidean", None)
    np.testing.assert_array_equal(
        found["labels"], reference.scores(x[::10], x, "euclidean").argmax(1)
    )


@pytest.mark.parametrize("lead", [0, 4, 15])
@pytest.mark.parametrize("is_last", [False, True])
def test_a_window_reads_rows_in_place(lead, is_last):
    x = buffers.empty((400,), np.float32)[lead : lead + 320].reshape(64, 5)
    x[:] = normal(64, 5)
    window = buffers.window(x, np.float32, is_last)
    assert window.values.ctypes.data % buffers.ALIGNMENT == 0
    assert np.shares_memory(window.values, x) == bool(lead or not is_last)
    np.testing.assert_array_equal(window.take(np.int32([0, 63, 64]), 0, "clip"), x[[0, 63, 63]])


def test_scattered_rows_of_a_large_file_are_read_in_order(tmp_path):
    file = np.lib.format.open_memmap(tmp_path / "a.npy", "w+", np.float32, (100_000, 1024))
    at = np.array([0, 32_767, 32_768, 70_000, 99_999])
    file[at] = normal(5, 1024)
    file.flush()
    found = rows.rows_of(tmp_path / "a.npy", None, jfeat.make_mesh("1x1")).take(at)
    np.testing.assert_array_equal(found, normal(5, 1024))
