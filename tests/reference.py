"""The paper in slow, plain float64 NumPy: the oracle for the tests."""

import numpy as np
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist


def f64(a):
    return np.asarray(a).astype(np.float64)


def unit(x):
    norms = np.linalg.norm(f64(x), axis=-1, keepdims=True)
    return f64(x) / np.where(norms == 0, 1, norms)


def extract(images, size, stride):
    rows, columns = (range(0, side - size + 1, stride) for side in images.shape[1:3])
    return np.array(
        [
            [image[y : y + size, x : x + size].ravel() for y in rows for x in columns]
            for image in images
        ]
    )


def normalize(x, eps):
    x = f64(x)
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps)


def zca(x, eps):
    variances, axes = np.linalg.eigh(np.cov(f64(x).T, bias=True))
    return (f64(x) - f64(x).mean(0)) @ axes / np.sqrt(variances + eps) @ axes.T


def scores(centroids, x, objective):
    """[n, k]; higher is better."""
    if objective == "euclidean":
        return -np.stack([np.square(f64(x) - c).sum(1) for c in f64(centroids)], axis=1)
    return (
        np.abs(f64(x) @ unit(centroids).T)
        if objective == "gain-shape"
        else unit(x) @ unit(centroids).T
    )


def losses(centroids, x, objective):
    """What each row's best centroid leaves unexplained."""
    if objective == "euclidean":
        mean = f64(x).mean(0)
        x, centroids = f64(x) - mean, f64(centroids) - mean
        return (np.square(centroids).sum(1) - 2 * x @ centroids.T).min(1) + np.square(x).sum(1)
    best = scores(centroids, x, objective).max(1)
    return np.square(f64(x)).sum(1) - best**2 if objective == "gain-shape" else 1 - best


def step(centroids, x, objective, weights=None, damping=0.0):
    x = f64(x)
    weights = np.ones(len(x)) if weights is None else f64(weights)
    labels = scores(centroids, x, objective).argmax(1)
    moved = []
    for j, c in enumerate(f64(centroids) if objective == "euclidean" else unit(centroids)):
        own, w = x[labels == j], weights[labels == j]
        if objective == "euclidean":
            moved.append((w @ own + damping * c) / (w.sum() + damping))
        else:
            total = (w * (own @ c)) @ own if objective == "gain-shape" else w @ unit(own)
            moved.append(unit(total + damping * c))
    return np.array(moved), labels


def grow(filters, seed, tau, delta, signed):
    filters = unit(filters)
    members, turned = [seed], [filters[seed]]
    while len(members) < len(filters):
        distance, cell, sign = min(
            (np.linalg.norm(sign * filters[cell] - member), cell, sign)
            for cell in range(len(filters))
            if cell not in members
            for sign in ((1,) if signed else (1, -1))
            for member in turned
        )
        if distance >= tau or max(np.linalg.norm(sign * filters[cell] - m) for m in turned) > delta:
            break
        members.append(cell)
        turned.append(sign * filters[cell])
    return members


def pool_grid(maps, grid):
    n, rows, columns, cells = maps.shape
    fine = maps.repeat(grid, 1).repeat(grid, 2)
    return fine.reshape(n, grid, rows, grid, columns, cells).mean((2, 4))


def encode(network, images):
    """Every layer's responses, by name."""
    maps, found = f64(images).reshape(*images.shape[:3], -1), {}
    for number, layer in enumerate(network.layers, 1):
        field = layer.field
        x = normalize(
            extract(np.sign(maps) * np.abs(maps) ** field.power, field.size, field.stride),
            field.eps,
        )
        z, filters = (x - f64(layer.whitener.mean)) @ f64(layer.whitener.matrix), f64(layer.filters)
        a = z @ filters.T
        if layer.activation == "triangle":
            distances = np.linalg.norm(z[:, :, None] - filters, axis=-1)
            a = np.maximum(distances.mean(-1, keepdims=True) - distances, 0)
        elif layer.activation == "relu":
            a = np.maximum(np.concatenate([a, -a], -1) - layer.threshold, 0)
        elif layer.activation != "linear":
            a = np.abs(a) if layer.activation == "abs" else f64(layer.activation(a))
        found[f"simple{number}"] = a.reshape(len(x), -1)
        if layer.groups:
            a = np.stack(
                [a[..., row[row >= 0]].max(-1) for row in np.asarray(layer.groups.members)], -1
            )
            found[f"complex{number}"] = a.reshape(len(x), -1)
        side = round(x.shape[1] ** 0.5)
        maps = a.reshape(len(x), side, side, -1)
    return found


def unexplained(centroids, x, objective):
    """[n, k], from differences, so that each row's figures are good to its own scale."""
    x, centroids = f64(x), f64(centroids) if objective == "euclidean" else unit(centroids)
    x = unit(x) if objective == "spherical" else x
    if objective == "gain-shape":
        return np.stack([np.square(x - np.outer(x @ c, c)).sum(1) for c in centroids], axis=1)
    return cdist(x, centroids, "sqeuclidean") / (2 if objective == "spherical" else 1)


def inexact(labels, centroids, x, objective):
    """The rows whose labels [n] or [n, m] leave over 0.1% more unexplained than the best would,
    beyond what rounding the row to float32 accounts for."""
    left, labels = unexplained(centroids, x, objective), np.reshape(labels, (len(x), -1))
    got, best = np.take_along_axis(left, labels, 1), np.sort(left, axis=1)[:, : labels.shape[1]]
    size = 1 if objective == "spherical" else np.linalg.norm(f64(x), axis=1, keepdims=True)
    return np.flatnonzero((np.sqrt(got) > np.sqrt(1.001 * best) + 2**-23 * size).any(axis=1))


def lloyd(centroids, x, objective, iterations, weights=None):
    """The centroids, and the objective before each update. An empty cell stays where it is."""
    x, weights = f64(x), np.ones(len(x)) if weights is None else f64(weights)
    centroids = f64(centroids) if objective == "euclidean" else unit(centroids)
    x, left = unit(x) if objective == "spherical" else x, []
    middle = np.median(x, axis=0) * (objective == "euclidean")
    x, centroids = x - middle, centroids - middle
    for _ in range(iterations):
        dots = x @ centroids.T
        dots = np.abs(dots) if objective == "gain-shape" else dots - np.square(centroids).sum(1) / 2
        labels = dots.argmax(1)
        gains = (x * centroids[labels]).sum(1) if objective == "gain-shape" else np.ones(len(x))
        squares = np.square(x - gains[:, None] * centroids[labels]).sum(1)
        left.append(np.average(squares, weights=weights) / (2 if objective == "spherical" else 1))
        pull = csr_array((weights * gains, (labels, np.arange(len(x)))), (len(centroids), len(x)))
        sums, mass = pull @ x, abs(pull).sum(1)[:, None]
        moved = sums / np.where(mass > 0, mass, 1) if objective == "euclidean" else unit(sums)
        centroids = np.where(mass > 0, moved, centroids)
    return centroids + middle, np.array(left)
