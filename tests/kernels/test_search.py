import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import PartitionSpec as P

import jfeat
from jfeat import devices, kernels, kmeans
from jfeat.kernels import segments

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


def expected(centroids, x, metric):
    dots = x.astype(np.float64) @ centroids.T
    return {
        "dot": dots,
        "absolute": np.abs(dots),
        "distance": 2 * dots - np.square(centroids).sum(1),
    }[metric]


@pytest.mark.parametrize(
    ("n", "d", "k", "metric", "precision"),
    [
        (1, 1, 1, "dot", "int8"),
        (70, 3, 300, "distance", "int8"),
        (261, 64, 131, "absolute", "int8"),
        (33, 200, 515, "dot", "bfloat16"),
        (9, 20, 40, "distance", "bfloat16"),
        (20, 1100, 4200, "dot", "int8"),
    ],
)
@pytest.mark.parametrize("kernel", ["portable", "hopper", "tpu"])
def test_every_kernel_finds_the_first_best_on_ragged_shapes(kernel, n, d, k, metric, precision):
    x, centroids = whole_numbers(n, d, 0), whole_numbers(k, d, 1)
    x[::2] *= -1  # scores of either sign
    with jax.default_device(jax.devices("cpu")[0]), interpreting(kernel):
        found = jax.jit(
            lambda c, x: kernels.search(
                kernels.prepare(c, metric=metric, precision=precision, kernel=kernel), x
            )
        )(centroids, x)
        np.testing.assert_array_equal(found.labels[:, 0], expected(centroids, x, metric).argmax(1))


@pytest.mark.parametrize("k", [33, 1000, 20_001])
def test_runners_up_are_the_true_ones(k):
    x, centroids = normal(200, 8), normal(k, 8, seed=1)
    found = jax.jit(
        lambda c, x: kernels.search(
            kernels.prepare(c, metric="distance", precision="float32"), x, count=4
        )
    )(centroids, x)
    order = np.argsort(-expected(centroids, x, "distance"), axis=1)
    padded = (order[:, :4] == 0).any(axis=1)  # copies of centroid 0 may follow it
    np.testing.assert_array_equal(found.labels[~padded], order[~padded, :4])
    np.testing.assert_array_equal(found.labels[:, 0], order[:, 0])


@four_devices
@pytest.mark.parametrize(
    ("kernel", "platform", "call"),
    [("hopper", "cuda", "mosaic_gpu"), ("tpu", "tpu", "tpu_custom_call")],
)
@pytest.mark.parametrize(
    ("objective", "precision", "d"), [("gain-shape", "int8", 2048), ("euclidean", "bfloat16", 60)]
)
def test_a_sharded_training_step_lowers_for_accelerators(
    kernel, platform, call, objective, precision, d
):
    def step(centroids, x):
        options = {"objective": objective, "precision": precision, "kernel": kernel}
        return kmeans.step(KEY, centroids, x, data_axis="data", model_axis="model", **options)[0]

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
