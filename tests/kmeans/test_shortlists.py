import jax
import numpy as np
import pytest

from jfeat.kmeans import matching, shortlists

import reference
from support import normal


@pytest.mark.parametrize(
    ("objective", "centre", "scale"),
    [
        ("spherical", False, 1),
        ("spherical", True, 1),
        ("euclidean", True, 1),
        ("euclidean", True, 1e-13),
        ("gain-shape", False, 1),
    ],
)
def test_sure_rows_are_right_and_the_rest_are_settled(objective, centre, scale):
    x = (normal(8000, 48) + centre) * np.exp(normal(8000, 1, seed=1) / 4) * scale
    centroids = matching.canonical(x[-128:], objective)
    origin = np.full(48, 0.1 * centre * scale, np.float32)

    @jax.jit
    def both(centroids, x):
        options = {"precision": "int8", "kernel": "portable", "centre": centre, "origin": origin}
        dictionary = matching.prepare(centroids, objective=objective, **options)
        coded = shortlists.code(dictionary, x)
        drawn = shortlists.draw_up(dictionary, coded, np.full((len(x), 4), -1))
        ranking = shortlists.ranking(centroids, objective, centre, origin, np.float32)
        return drawn, shortlists.settle(ranking, x, drawn.candidates, objective)

    with jax.default_device(jax.devices("cpu")[0]):
        drawn, settled = jax.device_get(both(centroids, x))
    best, sure = reference.scores(centroids, x, objective).argmax(1), drawn.margins > 0
    assert sure.mean() > 0.5 and (drawn.candidates[~sure, 0] != best[~sure]).any()
    np.testing.assert_array_equal(drawn.candidates[sure, 0], best[sure])
    np.testing.assert_array_equal(settled.candidates[:, 0], best)
    assert np.median(drawn.margins[sure] / settled.margins[sure]) == pytest.approx(1, abs=0.03)


def test_rows_whose_best_may_be_missing_are_marked():
    centres = normal(40, 48, seed=1)
    x = centres[np.arange(4000) % 40] + normal(4000, 48) / 100
    centroids = np.concatenate([x[:40], x[40:400:40]])  # ten lie in the first cluster
    with jax.default_device(jax.devices("cpu")[0]):
        dictionary = matching.prepare(
            centroids, objective="euclidean", precision="int8", kernel="portable"
        )
        coded = shortlists.code(dictionary, x)
        drawn = jax.device_get(shortlists.draw_up(dictionary, coded, np.full((len(x), 4), -1)))
    best = reference.scores(centroids, x, "euclidean").argmax(1)
    missing = (drawn.candidates != best[:, None]).all(axis=1)
    assert missing.any()
    np.testing.assert_array_equal(drawn.margins < 0, np.arange(4000) % 40 == 0)
    assert (drawn.margins[missing] < 0).all()


@pytest.mark.parametrize("objective", ["spherical", "euclidean", "gain-shape"])
def test_settling_with_int8_centroids_errs_only_on_near_ties(objective):
    x = normal(4000, 256) + 3 * (objective == "euclidean")
    centroids = np.asarray(matching.canonical(x[:4] + normal(4, 256, seed=1), objective))
    ranking = shortlists.ranking(centroids, objective, True, x.mean(axis=0), np.int8)
    settled = shortlists.settle(ranking, x, np.tile(np.arange(4), (len(x), 1)), objective)
    scores = reference.scores(centroids, x, objective)
    chosen = np.take_along_axis(scores, np.asarray(settled.candidates[:, :1]), 1)[:, 0]
    assert (scores.max(axis=1) - chosen).max() < 0.05 * scores.std(axis=1).mean()
