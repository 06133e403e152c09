import functools

import jax
import numpy as np
import pytest

from jfeat import kmeans

import reference
from support import KEY, four_devices, normal


@pytest.mark.parametrize("objective", ["gain-shape", "spherical"])
def test_zero_rows_neither_seed_nor_capture(objective):
    x = np.concatenate([np.zeros((200, 4), np.float32), normal(20, 4)])
    for start in (kmeans.from_rows, kmeans.plus_plus):
        centroids = start(KEY, x, 5, objective=objective)
        np.testing.assert_allclose(np.linalg.norm(centroids, axis=1), 1, atol=1e-6)
    assert kmeans.statistics(centroids, x, objective=objective).counts.sum() == 20


@pytest.mark.parametrize("rounds", [10, 64])
def test_plus_plus_finds_separate_clusters(rounds):
    x = np.repeat(normal(40, 16) * 30, 25, axis=0) + normal(1000, 16, seed=1)
    seeds = kmeans.plus_plus(KEY, x, 40, objective="euclidean", rounds=rounds)
    assert len(set(reference.scores(x[::25], seeds, "euclidean").argmax(1))) >= (
        40 if rounds == 64 else 37
    )


@four_devices
@pytest.mark.parametrize("start", [kmeans.from_rows, kmeans.plus_plus])
def test_every_shard_gets_one_start_from_all_rows(start):
    x, keys = normal(4, 5, 3), jax.random.split(KEY, 4)
    start = functools.partial(start, k=12, objective="euclidean")  # more than a shard has
    found = np.asarray(jax.pmap(functools.partial(start, data_axis="i"), "i")(keys, x))
    np.testing.assert_array_equal(found, np.stack([start(keys[0], x.reshape(20, 3))] * 4))
    assert len(np.unique(found[0], axis=0)) == 12
