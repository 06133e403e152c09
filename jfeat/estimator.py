"""jfeat's K-means as a scikit-learn estimator."""

from typing import Any, Self

import jax
import numpy as np

from jfeat import kmeans
from jfeat.arrays import unit
from jfeat.clustering.fit import fit_kmeans
from jfeat.kmeans import Objective, objectives, updating

try:
    from sklearn import base
    from sklearn.metrics import euclidean_distances
    from sklearn.utils import check_random_state
    from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data
except ImportError as error:
    raise ImportError("install jfeat's sklearn extra, or: pip install scikit-learn") from error

MERGED = 2**16  # values, up to which equal rows are merged, so that their order changes no bit


class KMeans(
    base.ClassNamePrefixFeaturesOutMixin,
    base.TransformerMixin,
    base.ClusterMixin,
    base.BaseEstimator,
):
    """`fit_kmeans` and `kmeans.assign` under scikit-learn's names.

    `n_init`, `max_iter` and `tol` are `restarts`, `iterations` and `tolerance`. A fit sets
    `cluster_centers_`, `labels_`, `inertia_`, `n_iter_` and `converged_`. The inertia is the
    weighted sum of what the objective leaves unexplained.
    """

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        objective: Objective = "euclidean",
        init: Any = "k-means++",
        n_init: int | str = 1,
        max_iter: int = 300,
        tol: float = 1e-4,
        random_state: Any = None,
        mesh: Any = None,
    ) -> None:
        self.n_clusters, self.objective, self.init, self.n_init = (
            n_clusters,
            objective,
            init,
            n_init,
        )
        self.max_iter, self.tol, self.random_state, self.mesh = max_iter, tol, random_state, mesh

    def _rows(self, X: Any, *, reset: bool = False) -> np.ndarray:
        if not reset:
            check_is_fitted(self)
        return validate_data(self, X, dtype=[np.float64, np.float32, np.float16], reset=reset)

    def _start(self, x: np.ndarray, weights: np.ndarray, iterations: int) -> None:
        if x.size <= MERGED:
            rows, copy_of = np.unique(x[weights > 0], axis=0, return_inverse=True)
            if len(rows) >= self.n_clusters:
                x, weights = rows, np.bincount(copy_of.ravel(), weights[weights > 0])
        names = {"k-means++": "kmeans++", "random": "rows"}
        fit = fit_kmeans(
            jax.random.key(check_random_state(self.random_state).randint(2**31)),
            x,
            self.n_clusters,
            objective=self.objective,
            iterations=iterations,
            init=names.get(self.init, self.init) if isinstance(self.init, str) else self.init,
            weights=weights,
            tolerance=self.tol,
            restarts=1 if self.n_init == "auto" else int(self.n_init),
            mesh=self.mesh,
        )
        self.cluster_centers_ = np.array(fit.centroids, np.promote_types(x.dtype, np.float32))
        self.n_iter_, self._n_features_out = len(fit.objective), self.n_clusters
        self.converged_ = fit.converged or self.n_iter_ < iterations

    def _label(self, x: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, float]:
        labels, found, _ = kmeans.assign(self.cluster_centers_, x, objective=self.objective)
        scores = np.asarray(found, np.float64)
        if self.objective == "gain-shape":
            left = np.einsum("nd,nd->n", x, x, dtype=np.float64) - scores**2
        else:
            left = -scores if self.objective == "euclidean" else (1 - scores) * x.any(axis=1)
        return np.array(labels), float(weights @ left.clip(0))

    def fit(self, X: Any, y: None = None, sample_weight: Any = None) -> Self:
        weights = _weights(sample_weight, x := self._rows(X, reset=True))
        self._start(x, weights, self.max_iter)
        self.labels_, self.inertia_ = self._label(x, weights)
        self._behind = np.bincount(self.labels_, weights, self.n_clusters)
        return self

    def partial_fit(self, X: Any, y: None = None, sample_weight: Any = None) -> Self:
        """Move each centre to the mean of its rows in this batch and in those before."""
        first = not hasattr(self, "cluster_centers_")
        weights = _weights(sample_weight, x := self._rows(X, reset=first))
        if first:
            self._start(x, weights, 1)
            self._behind = np.zeros(self.n_clusters)
        # float32 would lose the digits of rows that lie far from zero
        origin = np.median(self.cluster_centers_, axis=0) * (self.objective == "euclidean")
        centres = objectives.canonical(self.cluster_centers_ - origin, self.objective)
        found = kmeans.statistics(centres, x - origin, objective=self.objective, weights=weights)
        damping = jax.numpy.asarray(self._behind, np.float32)
        moved, behind = updating.move(
            centres, found, objective=self.objective, damping=damping, orient=False
        )
        self.cluster_centers_, self._behind = np.asarray(moved) + origin, np.asarray(behind)
        self.labels_, self.inertia_ = self._label(x, weights)
        return self

    def predict(self, X: Any) -> np.ndarray:
        x = self._rows(X)
        return np.array(kmeans.assign(self.cluster_centers_, x, objective=self.objective).labels)

    def transform(self, X: Any) -> np.ndarray:
        """Each row's distance to each centre; between directions, unless it is Euclidean."""
        x, centres = self._rows(X), self.cluster_centers_
        if self.objective == "euclidean":
            origin = np.median(centres, axis=0).astype(np.promote_types(x.dtype, np.float32))
            return euclidean_distances(x - origin, (centres - origin).astype(origin.dtype))
        cosines = np.asarray(unit(jax.numpy.asarray(x, np.float32))) @ centres.T
        cosines = np.abs(cosines) if self.objective == "gain-shape" else cosines
        return np.sqrt((2 - 2 * cosines).clip(0))

    def score(self, X: Any, y: None = None, sample_weight: Any = None) -> float:
        """The negated inertia."""
        x = self._rows(X)
        return -self._label(x, _weights(sample_weight, x))[1]


def _weights(given: Any, x: np.ndarray) -> np.ndarray:
    return _check_sample_weight(given, x, dtype=np.float64, ensure_non_negative=True)
