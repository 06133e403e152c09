"""What must hold on whatever device JAX has. The GPU benchmark runs these first."""

import jax
import numpy as np
import pytest

import jfeat
from jfeat import grouping, kernels, kmeans, whitening
from jfeat.kernels import trust
from jfeat.kmeans.plan import make_plan

import awkward
import reference
from support import KEY, OBJECTIVES, normal

FUSED = kernels.default_kernel()


@pytest.mark.skipif(jax.default_backend() == "cpu", reason="tests/kernels does this on a CPU")
@pytest.mark.parametrize("kernel", sorted({FUSED, "portable"}))
@pytest.mark.parametrize("precision", ["int8", "bfloat16"])
@pytest.mark.parametrize(
    ("d", "either_sign"), [(20, False), (64, True), (512, False), (2048, True)]
)
def test_no_search_has_to_be_dropped(kernel, precision, d, either_sign):
    assert trust.agrees(kernel, precision, either_sign, d)


@pytest.mark.skipif(FUSED == "portable", reason="this device has no fused kernel")
@pytest.mark.parametrize(("d", "k"), [(100, 70_001), (512, 40_000), (2048, 20_001)])
def test_the_fused_kernel_over_several_spans(d, k):
    x, centroids = normal(1000, d), normal(k, d, seed=1)
    centroids[k // 2 :] = centroids[: k - k // 2]  # ties
    labels = kmeans.assign(centroids, x, objective="spherical").labels
    assert np.mean(labels == reference.scores(centroids, x, "spherical").argmax(1)) > 0.995


@pytest.mark.skipif(jax.default_backend() == "cpu", reason="tests/clustering does this on a CPU")
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_fit_gives_the_same_bits_every_time_and_the_float32_objective(objective):
    x = normal(40_000, 64)
    first, second, exact = (
        jfeat.fit_kmeans(
            KEY,
            x,
            512,
            objective=objective,
            init=x[:512],
            iterations=3,
            precision=precision,
            mesh="1x1",
        )
        for precision in (None, None, "float32")
    )
    np.testing.assert_array_equal(first.centroids, second.centroids)
    np.testing.assert_allclose(first.objective, exact.objective, rtol=1e-3)


@pytest.mark.skipif(jax.default_backend() == "cpu", reason="tests/kmeans does this on a CPU")
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_awkward_rows_get_exact_labels(objective):
    assert make_plan(objective, 30_000, 512, 64).kernel == FUSED
    for kind in [*awkward.KINDS, "rare far rows"]:
        x = awkward.rows(kind, 30_000, 64)
        centroids = awkward.start(x, 512)
        labels = np.asarray(kmeans.assign(centroids, x, objective=objective).labels)
        assert not len(reference.inexact(labels[::10], centroids, x[::10], objective)), kind


@pytest.mark.skipif(jax.default_backend() == "cpu", reason="tests/kmeans does this on a CPU")
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_awkward_rows_reach_the_float32_objective(objective):
    plan = make_plan(objective, 60_000, 512, 64, passes=10)
    assert (plan.kernel, plan.skips, plan.ladder[0]) == (FUSED, True, "int8")
    for kind in [*awkward.KINDS, "rare far rows"]:
        x = awkward.rows(kind, 60_000, 64)
        options = {"objective": objective, "init": awkward.start(x, 512), "mesh": "1x1"}
        found, exact = (
            jfeat.fit_kmeans(KEY, x, 512, precision=precision, **options).objective
            for precision in (None, "float32")
        )
        assert found[-1] <= 1.001 * exact[-1], kind
        assert (np.diff(found) <= 2e-6 * found[1:]).all(), kind


# TF32 keeps 10 bits. Each tolerance below is at least ten times too tight for it.


def test_whitening_is_true_float32():
    x = normal(4096, 256) @ (np.eye(256, dtype=np.float32) + normal(256, 256, seed=1) / 64)
    moments = whitening.moments(x)
    np.testing.assert_allclose(moments.covariance, np.cov(reference.f64(x).T, bias=True), atol=6e-6)
    found = whitening.apply(whitening.fit(moments, eps=0.1, kind="zca"), x)
    np.testing.assert_allclose(found, reference.zca(x, 0.1), atol=1.5e-4)


def test_grouping_thresholds_are_true_float32():
    filters = reference.unit(normal(256, 64))
    cosines = filters @ filters.T - np.eye(256)
    nearest = np.sqrt(2 - 2 * cosines.max(1))
    np.testing.assert_allclose(
        grouping.nearest_distances(filters, np.arange(256), signed=True), nearest, atol=2e-6
    )
    for cell in range(8):
        sizes = [
            grouping.grow(
                filters, np.arange(128), tau=nearest[cell] + s, delta=2.0, signed=True
            ).sizes[cell]
            for s in (-3e-6, 3e-6)
        ]
        assert sizes[0] == 1 < sizes[1]


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_assignment_is_true_float32(objective):
    x, centroids = normal(2000, 128), np.repeat(normal(64, 128, seed=1), 4, axis=0)
    centroids += 3e-4 * normal(256, 128, seed=2)  # near ties
    scores = reference.scores(centroids, x, objective)
    labels = np.asarray(kmeans.assign(centroids, x, objective=objective).labels)
    assert np.mean(labels == scores.argmax(1)) > 0.98
    assert (scores.max(1) - scores[np.arange(2000), labels]).max() < 2e-6 * np.abs(scores).max()
