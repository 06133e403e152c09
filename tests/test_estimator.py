import numpy as np
import pytest
from sklearn import cluster
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import jfeat

import reference
from support import normal

X = normal(700, 6) + 9 * np.tile(np.eye(3, 6, dtype=np.float32), (234, 1))[:700]


@pytest.mark.slow
def test_scikit_learns_checks():
    check_estimator(jfeat.KMeans(3, max_iter=20, mesh="1x1"))


def test_it_equals_scikit_learns_from_the_same_start():
    weights, options = np.arange(700) % 4, {"init": X[:3], "n_init": 1}
    ours = jfeat.KMeans(3, mesh="1x1", **options).fit(X, sample_weight=weights)
    theirs = cluster.KMeans(3, **options).fit(X, sample_weight=weights)
    np.testing.assert_array_equal(ours.labels_, theirs.labels_)
    np.testing.assert_allclose(ours.transform(X), theirs.transform(X), atol=1e-3)
    assert (ours.inertia_, ours.score(X)) == pytest.approx(
        (theirs.inertia_, theirs.score(X)), rel=1e-4
    )
    assert ours.converged_


@pytest.mark.parametrize(
    "objective", ["euclidean", pytest.param("gain-shape", marks=pytest.mark.slow), "spherical"]
)
def test_batches_add_up_to_a_pass(objective):
    model = jfeat.KMeans(3, objective=objective, init=X[:3], mesh="1x1")
    for batch in np.split(X, 2):
        model.partial_fit(batch)
    expected = reference.lloyd(X[:3], X, objective, 3)[0]
    np.testing.assert_allclose(model.cluster_centers_, expected, atol=2e-3)
    assert -model.score(X) == pytest.approx(
        reference.losses(expected, X, objective).sum(), rel=1e-3
    )
    np.testing.assert_array_equal(model.transform(X).argmin(1), model.predict(X))


def test_a_grid_search_over_a_pipeline():
    pipeline = make_pipeline(
        StandardScaler(), jfeat.KMeans(3, init="random", random_state=0, mesh="1x1")
    )
    search = GridSearchCV(pipeline, {"kmeans__max_iter": [1, 30]}, cv=2).fit(X)
    assert search.best_params_ == {"kmeans__max_iter": 30}
