"""Stand-ins along leading directions: their bounds, when they are chosen, and fits with them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jfeat
from jfeat import kmeans
from jfeat.kmeans import fitting, leading
from jfeat.kmeans import plan as plans

import awkward
import reference
from support import KEY, each_mesh, normal, on_mesh

N, D, K, WIDTH = 4096, 128, 512, 32
TURN = np.linalg.qr(normal(D, D, seed=9))[0]


def steep(seed=0):
    """Rows whose spectrum falls fast, along no particular columns. A few lie wholly in the tail,
    in clusters of their own."""
    x = normal(N, D, seed=seed) / np.arange(1, D + 1)
    x[:40] = 0.01 * normal(40, D, seed=seed + 1)
    x[:40, D // 2 :] += normal(4, D // 2, seed=seed + 2)[np.arange(40) % 4]
    return (x @ TURN).astype(np.float32)


def found_in(x, xp=np):
    return leading.find(xp, x[-leading.sample_size(K, D) :], K, WIDTH, 4)


@pytest.fixture
def every_fit_is_large(monkeypatch):
    monkeypatch.setattr(plans, "WORTHWHILE", 0)


@pytest.mark.parametrize("kind", ["plain", "outliers", "heavy tails", "quiet columns", "tight"])
def test_stand_ins_bound_distances_whatever_the_frame(kind):
    x = awkward.rows(kind, 200, D)
    narrow = reference.f64(leading.stand_ins(x, found_in(steep())[0].basis))
    lower, true = (np.linalg.norm(a[:, None] - a[None], axis=2) for a in (narrow, reference.f64(x)))
    upper = leading.widened(lower, narrow[:, -1:], narrow[None, :, -1])
    lengths = np.linalg.norm(x, axis=1)
    rounding = 1e-5 * (lengths[:, None] + lengths[None])
    assert (lower <= true + rounding).all()
    assert (true <= upper + rounding).all()


@pytest.mark.parametrize("xp", [np, jnp])
def test_they_pay_only_on_a_steep_spectrum(xp):
    spoilt = steep() + 100 * TURN[-1]
    spoilt[::100] = 1e6 * normal(len(spoilt[::100]), D)
    assert found_in(steep(), xp)[1]
    assert found_in(spoilt, xp)[1]
    assert not found_in(normal(N, D), xp)[1]


@each_mesh
@pytest.mark.usefixtures("every_fit_is_large")
def test_rows_that_the_sample_missed_go_on_to_the_whole_product(mesh):
    frame, _ = found_in(steep())

    def fit(centroids, x, **axes):
        shards = 2 if axes["model_axis"] else 1
        plan = plans.make_plan("euclidean", N, K, D, passes=10, shards=shards, **axes)
        plan = plans.with_stand_ins(plan, N, D)
        assert plan.rungs[1:3] == ("leading", "int8")
        return fitting.iterate(plan, KEY, centroids, x, jnp.ones(len(x)), 10, frame=frame)

    fit = on_mesh(fit, mesh, (P("model"), P("data")), (P("model"), P(), P()))
    for x, least, most in ((steep(), 0.001, 0.2), (awkward.rows("tight", N, D), 0.2, 1)):
        start = awkward.start(x, K)
        _, info, searched = fit(start, x)
        expected = reference.lloyd(start, x, "euclidean", 10)[1]
        np.testing.assert_allclose(info.objective[0], expected[0], rtol=1e-4)
        assert info.objective[-1] <= 1.001 * expected[-1]
        assert least < searched[:, 2].sum() / searched[:, 1].sum() <= most


@pytest.mark.usefixtures("every_fit_is_large")
def test_whole_fits_choose_them(monkeypatch):
    x, ran = steep(), []
    start = awkward.start(x, K)
    expected = reference.lloyd(start, x, "spherical", 3)[1]
    fit = jfeat.fit_kmeans(KEY, x, K, objective="spherical", init=start, iterations=3, mesh="1x1")
    assert fit.search[0] == "leading"
    np.testing.assert_allclose(fit.objective, expected, rtol=1e-3)

    def noted(plan, *given, iterate=fitting.iterate):
        jax.debug.callback(lambda: ran.append(plan.width))
        return iterate(plan, *given)

    monkeypatch.setattr(fitting, "iterate", noted)
    lloyd = functools.partial(kmeans.lloyd, KEY, start, objective="spherical", iterations=3)
    np.testing.assert_allclose(lloyd(x)[1].objective, expected, rtol=1e-3)
    jax.block_until_ready(lloyd(normal(N, D)))
    jax.effects_barrier()
    assert ran == [WIDTH, 0]
