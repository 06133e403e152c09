import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, precision_recall_curve

from jfeat import InputError, metrics

from support import normal


@given(st.integers(0, 999), st.sampled_from([0.3, 2, 1000]))
def test_scores_and_curves_equal_scikit_learns(seed, levels):
    responses, labels = (
        np.round(normal(300, 4, seed=seed) * levels),
        normal(300, seed=seed + 1) > 0.8,
    )
    expected = [average_precision_score(labels, column) for column in responses.T]
    np.testing.assert_allclose(metrics.average_precision(responses, labels), expected, rtol=1e-5)
    on_accelerators = jax.jit(jax.vmap(metrics._on_device, (1, None)))(responses, labels)
    np.testing.assert_allclose(on_accelerators, expected, rtol=1e-5)
    curve = metrics.precision_recall(responses, labels)
    precision, recall, thresholds = precision_recall_curve(labels, responses[:, 1])
    at = np.searchsorted(thresholds, curve.thresholds[:, 1])
    np.testing.assert_allclose(curve.precision[:, 1], precision[at], rtol=1e-5)
    np.testing.assert_allclose(curve.recall[:, 1], recall[at], rtol=1e-5)


def test_cells_beyond_one_tile():
    responses, labels = normal(30_000, 150), normal(30_000, seed=1) > 1
    found = metrics.average_precision(responses, labels)
    expected = [average_precision_score(labels, responses[:, j]) for j in (0, 75, 149)]
    np.testing.assert_allclose(found[np.array([0, 75, 149])], expected, rtol=1e-4)


@pytest.mark.parametrize("row", [0, 50, 99])
def test_a_constant_cell_scores_chance(row):
    assert metrics.average_precision(np.ones((100, 1)), np.arange(100) == row)[0] == pytest.approx(
        0.01
    )


def test_no_positives_is_an_error():
    with pytest.raises(InputError, match="no positives"):
        metrics.average_precision(np.ones((5, 1)), np.zeros(5))
