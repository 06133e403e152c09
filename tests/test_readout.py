import jax
import numpy as np
import pytest
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

import jfeat
from jfeat import readout
from jfeat.data import rows

from support import KEY, four_devices, normal


def problem(n, d, noise):
    """Correlated features on many scales, one of them constant, and three classes."""
    z = normal(n, d) + 2 * normal(n, 1, seed=1)
    labels = (z @ normal(d, 3, seed=2) / d**0.5 + noise * normal(n, 3, seed=3)).argmax(1)
    x = (z + 50) * np.geomspace(0.01, 100, d, dtype=np.float32)
    x[:, 1] = 7
    return x, labels


def scikit_learns(x, labels, penalty):
    z = StandardScaler().fit_transform(x.astype(float))
    svm = LinearSVC(C=1 / (penalty * len(x)), intercept_scaling=100, tol=1e-8, dual=False)
    return svm.fit(z, labels).decision_function(z)


def test_a_fit_equals_scikit_learns():
    x, labels = problem(601, 12, 0.5)
    found, info = jax.jit(lambda x: readout.fit(KEY, x, labels, classes=3, penalty=0.01))(x)
    np.testing.assert_allclose(readout.scores(found, x), scikit_learns(x, labels, 0.01), atol=0.03)
    assert info.steps < 20


@pytest.mark.parametrize("mesh", ["1x1", pytest.param("2x2", marks=four_devices)])
def test_rows_stream_from_a_file(mesh, tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "batch_rows", lambda d: 128)
    x, labels = problem(601, 12, 0.5)
    np.save(tmp_path / "x.npy", x)
    assert rows.rows_of(tmp_path / "x.npy", None, jfeat.make_mesh(mesh)).batches > 2
    found, info = jfeat.fit_readout(KEY, tmp_path / "x.npy", labels, classes=3, mesh=mesh)
    expected = scikit_learns(x, labels, float(info.penalty))
    np.testing.assert_allclose(readout.scores(found, x), expected, rtol=0.02, atol=0.03)


def test_the_penalty_follows_the_noise_and_is_near_the_best():
    penalties = []
    for noise in (0.0, 2.0):
        x, labels = problem(3000, 100, noise)
        found, info = readout.fit(KEY, x[:500], labels[:500], classes=3)
        scaler = StandardScaler().fit(x[:500])
        best = max(
            LinearSVC(C=c, dual=False)
            .fit(scaler.transform(x[:500]), labels[:500])
            .score(scaler.transform(x[500:]), labels[500:])
            for c in np.geomspace(1e-4, 1, 5)
        )
        assert np.mean(readout.scores(found, x[500:]).argmax(1) == labels[500:]) > best - 0.03
        penalties.append(info.penalty)
    assert penalties[1] > 5 * penalties[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": np.arange(7)}, r"give \[n, d\] and \[n\]"),
        ({"labels": np.arange(8)}, "run from 0 to 7"),
        ({"labels": np.zeros(8)}, "number the classes"),
        ({"penalty": 0}, "positive"),
        ({"x": np.where(np.eye(8, 2, -5), np.nan, 1)}, "row 5 holds NaN"),
    ],
)
def test_bad_input_is_named(change, message):
    given = {"x": normal(8, 2), "labels": np.arange(8) % 2, "classes": 2, "mesh": "1x1"}
    with pytest.raises(jfeat.InputError, match=message):
        jfeat.fit_readout(KEY, **given | change)
