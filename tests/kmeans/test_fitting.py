"""Whole fits against Lloyd's algorithm in float64, with every shortcut taken."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from jfeat import devices, kmeans
from jfeat.kmeans import fitting
from jfeat.kmeans import plan as plans

import awkward
import reference
from support import KEY, each_mesh, four_devices, normal, on_mesh

N, D, K = 6144, 32, 512


def plan_of(objective, n, k, d, **axes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plans, "WORTHWHILE", 0)
        shards = 2 if axes["model_axis"] else 1
        return plans.make_plan(objective, n, k, d, passes=10, shards=shards, **axes)


@functools.cache
def fitter(objective, mesh, n=N, k=K, d=D):
    def fit(centroids, x, **axes):
        plan = plan_of(objective, n, k, d, **axes)
        return fitting.iterate(plan, KEY, centroids, x, jnp.ones(len(x)), 10)

    return on_mesh(fit, mesh, (P("model"), P("data")), (P("model"), P(), P()))


@functools.lru_cache(maxsize=64)
def problem(kind, objective, seed=0, n=N, k=K, d=D):
    x = awkward.rows(kind, n, d, seed)
    start = awkward.start(x, k, seed)
    return start, x, reference.lloyd(start, x, objective, 10)[1]


def assert_follows(info, expected, name):
    assert info.objective[-1] <= 1.001 * expected[-1], name
    np.testing.assert_allclose(info.objective[0], expected[0], rtol=1e-3, err_msg=name)
    assert (np.diff(info.objective) <= 2e-6 * info.objective[1:]).all(), name


@pytest.mark.parametrize(
    ("objective", "mesh"),
    [
        ("euclidean", "1x1"),
        ("gain-shape", "1x1"),
        pytest.param("euclidean", "2x2", marks=four_devices),
        pytest.param("spherical", "2x2", marks=four_devices),
    ],
)
def test_a_fit_follows_float64_and_never_rises(objective, mesh):
    for kind in awkward.KINDS:
        if kind in ("cities", "offset") and objective == "gain-shape":
            continue  # in so narrow a cone every row needs differences, which take long
        start, x, expected = problem(kind, objective, len(kind))
        _, info, searched = fitter(objective, mesh)(start, x)
        assert_follows(info, expected, kind)
        assert (info.counts.sum(axis=1) == N).all()
        if kind == "overlapping":
            glanced, int8, dearer = np.split(np.sum(searched, axis=0) / N, [1, 2])
            assert glanced > 1
            assert 1 <= int8 < 8
            assert dearer.sum() < 0.5


@pytest.mark.slow
def test_an_accelerators_tiles_and_ladder_in_64_bit_mode():
    start, x, expected = problem("missing values", "euclidean")
    padded = np.concatenate([x, np.full((2 * N, D), np.nan, np.float32)])  # of weight 0
    weights = (np.arange(3 * N) < N).astype(np.float32)
    with devices.assume_accelerator(2**28), jax.enable_x64():
        plan = plan_of("euclidean", N, K, D, data_axis=None, model_axis=None)
        fit = jax.jit(functools.partial(fitting.iterate, plan, iterations=10))
        _, info, searched = jax.device_get(fit(KEY, start, padded, weights))
    assert_follows(info, expected, "accelerator")
    assert plan.rungs == ("shortlist", "int8", "bfloat16", "float32", "differences")
    assert searched.sum(axis=0).all()


@each_mesh
def test_places_in_five_cities(mesh):
    start, x, expected = problem("cities", "euclidean", 0, 20_000, 100, 2)
    assert_follows(fitter("euclidean", mesh, 20_000, 100, 2)(start, x)[1], expected, "cities")


@each_mesh
@pytest.mark.parametrize(
    ("kind", "objective", "n", "k", "d"),
    [
        ("rare far rows", "gain-shape", 16_000, 512, 32),
        pytest.param("rare far rows", "gain-shape", 250_000, 512, 128, marks=pytest.mark.slow),
        pytest.param("quiet columns", "euclidean", 120_000, 1024, 192, marks=pytest.mark.slow),
    ],
)
def test_rows_too_rare_for_a_sample(kind, objective, n, k, d, mesh):
    start, x, expected = problem(kind, objective, 0, n, k, d)
    _, info, searched = fitter(objective, mesh, n, k, d)(start, x)
    assert_follows(info, expected, kind)
    assert searched[:, 2].sum() < 0.1 * searched[:, 1].sum()  # int8 served the others


@pytest.mark.parametrize("heavy", [False, True])
def test_a_far_or_heavy_row_leaves_no_trace_in_the_cell_that_it_quits(heavy):
    far = 3.0 if heavy else 1e6
    x = np.float32([*(0.01 * normal(2000)), 0.45 * far, *[0.6 * far] * 50])[:, None]
    weights, start = np.ones(len(x)), np.float32([[0], [far]])
    if heavy:  # it drags its first cell along, yet the other comes nearer
        x[2000], x[2001:], weights[2000:] = 0.4999 * far, 0.501 * far, 1e5
    found, info = kmeans.lloyd(KEY, start, x, objective="euclidean", weights=weights, iterations=5)
    centroids, left = reference.lloyd(start, x, "euclidean", 5, weights)
    assert abs(centroids[0, 0]) < 0.01  # the row did leave
    np.testing.assert_allclose(found[0], centroids[0], atol=1e-6)
    np.testing.assert_allclose(info.objective, left, rtol=1e-3)


@four_devices
@pytest.mark.parametrize("transform", ["vmap", "pmap", "both axes of vmap"])
def test_lloyd_under_other_transformations(transform):
    x, start = normal(4, 300, 5), normal(8, 5, seed=1)
    fit = functools.partial(kmeans.lloyd, KEY, objective="spherical", iterations=6)
    if transform == "vmap":  # four fits
        found, rows = jax.vmap(fit, (None, 0))(start, x)[0][3], x[3]
    elif transform == "pmap":
        fit = functools.partial(fit, data_axis="i")
        found, rows = np.asarray(jax.pmap(fit, "i", in_axes=(None, 0))(start, x)[0])[3], x
    else:
        fit = jax.vmap(functools.partial(fit, data_axis="i", model_axis="j"), (0, None), 0, "j")
        found, rows = jax.vmap(fit, (None, 0), 0, "i")(start.reshape(2, 4, 5), x)[0][3], x
    expected = reference.lloyd(start, rows.reshape(-1, 5), "spherical", 6)[0]
    np.testing.assert_allclose(found.reshape(8, 5), expected, atol=1e-5)
