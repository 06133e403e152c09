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
