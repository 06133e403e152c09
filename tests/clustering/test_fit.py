import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from sklearn.cluster import KMeans

import jfeat
from jfeat import InputError, kmeans

import reference
from support import KEY, OBJECTIVES, four_devices, normal


def fit(x, k, objective="euclidean", **options):
    return jfeat.fit_kmeans(KEY, x, k, objective=objective, **{"mesh": "1x1"} | options)


def column(*values, dtype=np.float32):
    return np.array(values, dtype)[:, None]


def test_a_fit_equals_scikit_learns_and_leaves_its_input_alone():
    x, weights = normal(3000, 6), np.abs(normal(3000, seed=1))
    x.flags.writeable = False
    expected = KMeans(7, init=x[:7], max_iter=5, tol=0, n_init=1).fit(x, sample_weight=weights)
    np.testing.assert_allclose(
        fit(x, 7, init=x[:7], iterations=5, weights=weights).centroids,
        expected.cluster_centers_,
        atol=1e-4,
    )


def test_half_precision_rows_do_not_overflow():
    assert fit(np.full((2000, 1), 50, np.float16), 1).centroids[0, 0] == 50


@pytest.mark.parametrize(
    ("offset", "dtype"), [(100_000, np.float32), (10**12, np.float64), (2 * 10**9, np.int32)]
)
def test_a_large_offset(offset, dtype):
    x = column(0, 1, 4, 5, dtype=dtype) + offset
    found = kmeans.assign(fit(x, 2).centroids, x, objective="euclidean")
    assert found.labels[0] == found.labels[1] != found.labels[2] == found.labels[3]
    assert found.scores.sum() == -1


def test_labels_belong_to_the_returned_centroids():
    x = column(0, 1, 2, 10, 11)
    centroids = fit(x, 2, init=x[:2], iterations=1).centroids
    assert centroids.tolist() == [[0], [6]]
    assert kmeans.assign(centroids, x, objective="euclidean").labels.tolist() == [0, 0, 0, 1, 1]


@pytest.mark.parametrize(
    ("objective", "init"), list(zip(OBJECTIVES, ["rows", "rows", "kmeans++"], strict=True))
)
def test_duplicates(objective, init):
    x = np.float32([[1, 0]] * 99 + [[0, 1]])
    assert sorted(
        kmeans.assign(fit(x, 2, objective, init=init).centroids, x, objective=objective).sizes
    ) == [1, 99]
    with pytest.warns(UserWarning, match="only 2 distinct clusters"):
        assert np.isfinite(fit(x, 3, objective, init=init).centroids).all()


@pytest.mark.parametrize("init", ["kmeans++", "rows", "gaussian"])
def test_a_row_of_weight_zero_is_never_a_seed(init):
    found = fit(column(2, 2, 7, 7, 900), 2, weights=[1, 1, 1, 1, 0], init=init)
    np.testing.assert_allclose(np.sort(found.centroids[:, 0]), [2, 7], atol=1e-5)


def test_types_layouts_and_files_give_the_same_clustering(tmp_path):
    x = np.round(normal(300, 5) * 20)
    np.save(tmp_path / "a.npy", x[:111].astype(jnp.bfloat16))
    np.save(tmp_path / "b.npy", np.asfortranarray(x[111:], ">f8"))
    forms = [x.astype(t) for t in (np.float64, np.float16, np.int32, np.int8)]
    forms += [
        np.asfortranarray(x),
        np.repeat(x, 2, 1)[:, ::2],
        jnp.asarray(x),
        x.tolist(),
        [x[:7], x[7:7], x[7:]],
    ]
    for form in [*forms, [tmp_path / "a.npy", tmp_path / "b.npy"]]:
        np.testing.assert_allclose(fit(form, 4).centroids, fit(x, 4).centroids, rtol=1e-5)


def test_bad_input_is_named(tmp_path):
    x = normal(5000, 1024)
    x[4999, 3] = np.nan
    np.save(tmp_path / "a.npy", x[:10])
    np.save(tmp_path / "b.npy", x)
    for rows, k, options, message in [
        (
            [tmp_path / "a.npy", tmp_path / "b.npy"],
            2,
            {"init": x[:2]},
            r"row 4999 of .*b\.npy holds NaN",
        ),
        (x[:3], 4, {}, "k is 4 but there are 3 rows"),
        (x[:0], 1, {}, r"no rows.*\(0, 1024\)"),
        (x[0], 1, {}, "reshape"),
        (x[:9] * 1e30, 1, {}, "row 0 holds a value beyond"),
        (x[:9] * 1e-30, 1, {}, "scale the rows up"),
        (x[:3], 1, {"weights": [1, -1, 1]}, "weight 1 is -1"),
        (x[:3], 1, {"objective": "cosine"}, "choose from gain-shape"),
        (x[:3], 2, {"init": x[:1]}, r"give \[2, 1024\]"),
        (x[:3], 1, {"mesh": "9x9"}, "needs 81 devices"),
    ]:
        with pytest.raises(InputError, match=message):
            fit(rows, k, **options)


def test_early_stopping_and_mini_batches():
    x = np.repeat(normal(8, 5) * 3, 500, axis=0) + normal(4000, 5, seed=1)  # sorted by cluster
    whole, early, mini = (
        fit(x, 8, iterations=40),
        fit(x, 8, iterations=40, tolerance=1e-3),
        fit(x, 8, iterations=2, batch_size=256),
    )
    assert len(early.objective) < 10
    assert (np.diff(whole.objective) <= 1e-6).all()
    for other in (early, mini):
        assert reference.losses(other.centroids, x, "euclidean").mean() < 1.01 * whole.objective[-1]


@four_devices
@pytest.mark.parametrize(
    ("n", "d", "k", "mesh", "objective", "precision"),
    [
        (19, 1, 5, "4x1", "euclidean", None),
        (3, 3, 2, "1x4", "spherical", None),
        (301, 100, 7, "2x2", "gain-shape", "int8"),
        (4000, 600, 5, "3x1", "spherical", "bfloat16"),
    ],
)
def test_any_mesh_follows_float64(n, d, k, mesh, objective, precision):
    x = normal(n, d)
    found = fit(x, k, objective, init=x[:k], iterations=3, precision=precision, mesh=mesh)
    centroids, left = reference.lloyd(x[:k], x, objective, 3)
    np.testing.assert_allclose(found.centroids, centroids, atol=1e-5)
    np.testing.assert_allclose(found.objective, left, rtol=1e-4)
    assert precision is None or set(found.search) == {precision}


@four_devices
def test_rows_that_are_already_sharded():
    x, mesh = normal(400, 5), jax.make_mesh((4,), ("batch",))
    weights = np.arange(400) % 3
    found = fit(jax.device_put(x, NamedSharding(mesh, P("batch"))), 6, mesh=None, weights=weights)
    np.testing.assert_allclose(found.centroids, fit(x, 6, weights=weights).centroids, atol=1e-4)
