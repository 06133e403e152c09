import contextlib
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import PartitionSpec as P

import jfeat
from jfeat import devices, kernels, kmeans
from jfeat.kernels import portable, segments, trust
from jfeat.kmeans.plan import make_plan

import reference
from support import KEY, four_devices, normal


def interpreting(kernel):
    if kernel == "tpu":
        return pltpu.force_tpu_interpret_mode()
    if kernel == "hopper" and not hasattr(plgpu, "force_gpu_interpret_mode"):
        pytest.skip("this JAX cannot interpret Mosaic GPU's transposed wgmma")
    return plgpu.force_gpu_interpret_mode() if kernel == "hopper" else contextlib.nullcontext()


def whole_numbers(n, d, seed):
    """Values that int8 and bfloat16 hold exactly, so that the answer is exact and has ties."""
    x = np.random.default_rng(seed).integers(-3, 4, (n, d)).astype(np.float32)
    x[:, 0] = 127
    return x


@pytest.mark.parametrize(
    ("n", "d", "k", "either_sign", "precision"),
    [
        (1, 1, 1, False, "int8"),
        (70, 3, 300, False, "int8"),
        (261, 64, 131, True, "int8"),
        (33, 200, 515, False, "bfloat16"),
        (20, 1100, 4200, False, "int8"),
        (20, 40, 2100, True, "int8"),
    ],
)
@pytest.mark.parametrize("kernel", ["portable", "hopper", "tpu"])
def test_every_kernel_finds_the_nearest_and_bounds_the_rest(
    kernel, n, d, k, either_sign, precision
):
    x, centroids = (
        whole_numbers(n, d, 0),
        whole_numbers(k, d, 1) * 2.0 ** (np.arange(k) % 2)[:, None],
    )
    x[::2] *= -1 if either_sign else 2

    def search(centroids, x):
        centroids, x = (kernels.quantize(a, precision) for a in (centroids, x))
        book = kernels.arrange(centroids, either_sign=either_sign, lanes=16, kernel=kernel)
        return portable.nearest(kernels.search(book, x), min(k, 3))

    with jax.default_device(jax.devices("cpu")[0]), interpreting(kernel):
        labels, squares, rest = jax.device_get(jax.jit(search)(centroids.astype(np.float32), x))
    expected = reference.unexplained(centroids, x, "euclidean").T
    if either_sign:
        expected = np.minimum(expected, reference.unexplained(-centroids, x, "euclidean").T)
    np.testing.assert_array_equal(expected[labels[0], np.arange(n)], expected.min(0))
    np.testing.assert_allclose(squares, np.take_along_axis(expected, labels, 0), 2e-5, 0.1)
    second = np.sort(expected, axis=0)[min(k - 1, 1)]
    np.put_along_axis(expected, labels, np.inf, 0)
    assert (rest <= expected.min(0) + 0.1).all()
    assert (rest >= 0.999 * second - 0.1).all()


@given(k=st.integers(1, 200_000), d=st.sampled_from([64, 512]), lanes=st.integers(1, 3000))
@settings(max_examples=1000)
def test_padding_keeps_a_layout(k, d, lanes):
    layout = portable._layout(k, d, lanes)
    assert portable._layout(math.prod(layout), d, lanes) == layout
    assert math.prod(layout) >= k
    assert math.prod(layout[1:4]) <= 2**portable.PLACE_BITS


@pytest.mark.parametrize("fault", [None, "disagrees", "failed"])
def test_an_accelerators_search_is_dropped_unless_it_agrees(fault, monkeypatch, caplog):
    product, calls = portable.product, []

    def faulty(a, b):
        if a.dtype != jnp.int8:
            return product(a, b)
        calls.append(a)
        assert fault != "failed"
        return jnp.abs(product(a, b)) if fault else product(a, b)

    def ladder(x):
        ladders.append(make_plan("euclidean", 10**6, 1000, 24, kernel="portable").ladder)
        return x

    monkeypatch.setattr(portable, "product", faulty)
    monkeypatch.setattr(trust, "_on_accelerator", lambda: True)
    monkeypatch.setattr(kernels, "trusted", functools.cache(trust.trusted.__wrapped__))
    ladders = []
    with devices.assume_accelerator(2**30):
        jax.jit(ladder)(0), ladder(0)
    assert ladders == [("int8", "bfloat16", "float32")[bool(fault) :]] * 2
    assert len(calls) == 1
    assert caplog.text.count("portable kernel in int8 " + (fault or "")) == bool(fault)


@four_devices
@pytest.mark.parametrize(
    ("kernel", "platform", "call"),
    [("hopper", "cuda", "mosaic_gpu"), ("tpu", "tpu", "tpu_custom_call")],
)
@pytest.mark.parametrize(
    ("objective", "precision", "d"), [("gain-shape", None, 2048), ("euclidean", "bfloat16", 60)]
)
def test_a_sharded_fit_lowers_for_accelerators(kernel, platform, call, objective, precision, d):
    def step(centroids, x):
        options = {"objective": objective, "precision": precision, "kernel": kernel}
        axes = {"data_axis": "data", "model_axis": "model"}
        return kmeans.lloyd(KEY, centroids, x, iterations=2, **axes, **options)[0]

    mapped = jax.shard_map(
        step, mesh=jfeat.make_mesh("2x2"), in_specs=(P("model"), P("data")), out_specs=P("model")
    )
    shapes = (jax.ShapeDtypeStruct((rows, d), jnp.float32) for rows in (150_000, 100_002))
    with devices.assume_accelerator(16 * 2**30):
        assert (
            call in jax.jit(mapped).trace(*shapes).lower(lowering_platforms=(platform,)).as_text()
        )


@pytest.mark.parametrize(("n", "k"), [(1, 3), (9, 1), (5000, 7), (300, 1000)])
def test_sorted_sums_equal_numpys(n, k):
    x = jnp.asarray(normal(n, 3))
    labels = (np.random.default_rng(0).random(n) ** 4 * k).astype(np.int32)  # very uneven
    sums = np.ones((k, 3))
    np.add.at(sums, labels, np.asarray(x))
    (found,) = jax.jit(
        lambda: segments.by_sorting([jnp.ones((k, 3))], jnp.asarray(labels), lambda at: [x[at]])
    )()
    np.testing.assert_allclose(found, sums, atol=1e-4)
