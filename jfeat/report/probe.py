"""Finding the cells that detect a class: chosen on one half of a probe set, scored on the other."""

import functools
import re
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, PartitionSpec

from jfeat import grouping, metrics, storage
from jfeat.arrays import ceil_div, even_tile, matmul
from jfeat.errors import require
from jfeat.inference import cells
from jfeat.inference.encoding import seen_by
from jfeat.monitor import Monitor
from jfeat.network import Layer, Network, activate, check_images, locate
from jfeat.parallel import hosts
from jfeat.parallel import mesh as meshes
from jfeat.parallel.mesh import BY_DATA, BY_MODEL, DATA, MODEL, WHOLE
from jfeat.report.probe_set import ProbeSet

SHOWN = 5  # cells of each layer whose curves are kept
POOLED = 3  # members that a complex cell needs to be chosen, if any has that many
RESAMPLES = 200


@jax.jit
def respond(layer: Layer, seen: Array, members: Array) -> Array:
    """[n, cells]: each cell's largest response over its members and all positions."""

    def of_cells(cells: Array) -> Array:
        a = activate(layer, matmul(layer.filters[cells], seen.reshape(-1, seen.shape[2]).T))
        return a.reshape(len(cells), *seen.shape[:2]).max(axis=2)

    return grouping.pooled(members, of_cells).T


def responses_of(layer: Layer, seen: np.ndarray, members: np.ndarray) -> np.ndarray:
    """`respond` for a few cells, with only their filters on the device."""
    few = cells.cut_down(layer, members)
    return np.asarray(respond(few, seen, few.groups.members))


@functools.cache
def _scorer(mesh: Mesh) -> Any:
    def score(layer: Layer, seen: Array, labels: Array, tile: Array) -> Array:
        layer = meshes.unwrap(layer)
        responses = respond(layer, seen, layer.groups.members[tile[0]])
        if mesh.shape[DATA] > 1:  # a ranking needs all rows, so each device takes a few cells
            responses = lax.all_to_all(responses, DATA, 1, 0, tiled=True)
        return metrics.average_precision(responses[: len(labels)], labels)[None]

    inputs = (BY_MODEL, BY_DATA, WHOLE, BY_MODEL)
    return meshes.spread(mesh, score, inputs, PartitionSpec(MODEL, DATA))


def _score_all(
    layer: Layer, seen: np.ndarray, labels: np.ndarray, members: np.ndarray, mesh: Mesh, tick: Any
) -> np.ndarray:
    """Every cell's average precision, a tile of each model shard's cells at a time."""
    data, model = mesh.shape[DATA], mesh.shape[MODEL]
    share = ceil_div(len(members), model)
    sizes = meshes.padded((members >= 0).sum(axis=1), share * model).reshape(model, share)
    order = np.argsort(sizes, axis=1, kind="stable").astype(np.int32)  # like sizes waste the least
    size = even_tile(share, data * int(np.clip(2**25 // seen[..., 0].size, 8, 256)), data)
    given = cells.share_out(mesh, layer, members), meshes.deal(mesh, seen)
    labels, scores = meshes.replicate(mesh, labels), np.zeros((model, share), np.float32)
    for start in range(0, share, size):
        tile = order[:, np.minimum(np.arange(start, start + size), share - 1)]
        found = _scorer(mesh)(*given, labels, meshes.deal(mesh, tile, axis=MODEL))
        np.put_along_axis(scores, tile, meshes.to_host(mesh, found), axis=1)
        tick(min(size * model, len(members) - start * model))
    return scores.reshape(-1)[: len(members)]


def describe(responses: np.ndarray, labels: np.ndarray) -> list[dict[str, Any]]:
    """For each column: average precision, its 95% interval, and precision at even recalls."""
    rng, labels = np.random.default_rng(0), np.asarray(labels, bool)
    classes = [np.flatnonzero(labels), np.flatnonzero(~labels)]
    drawn = np.concatenate([rng.choice(rows, (len(rows), RESAMPLES)) for rows in classes])
    curves = jax.device_get(metrics.precision_recall(responses, labels))
    described = []
    for i, score in enumerate(np.asarray(metrics.average_precision(responses, labels))):
        resampled = metrics.average_precision(responses[:, i][drawn], labels[drawn[:, 0]])
        at = np.searchsorted(curves.recall[:, i], np.linspace(0.01, 1, 100) - 1e-6)
        described.append(
            {
                "average_precision": float(score),
                "interval": np.quantile(np.asarray(resampled), [0.025, 0.975]).tolist(),
                "precision": curves.precision[at, i].astype(float).round(4).tolist(),
            }
        )
    return described


def probe(
    network: Network,
    patches: ProbeSet,
    *,
    layer: str | None = None,
    mesh: meshes.MeshLike = None,
    progress: bool = False,
) -> dict[str, Any]:
    """The best cells of `layer`; by default, of the top simple and complex cells."""
    check_images(network, patches.images)
    names = network.names[-2:] if layer is None else [layer]
    mesh, monitor = meshes.make_mesh(mesh), Monitor(progress)
    top = network.layers[locate(network, names[0])[0]]
    halves, seen = [patches.half(0), patches.half(1)], []
    with monitor.stage("encoding", 2) as tick:
        for images, _ in halves:
            seen.append(seen_by(network, names[0], images, mesh))
            tick()
    (_, choosing), (_, reporting) = halves
    result: dict[str, Any] = {
        "patches": len(patches.labels),
        "chance": float(reporting.mean()),
        "layers": {},
    }
    for name in names:
        members = cells.members_of(network, name)
        sizes = (members >= 0).sum(axis=1)
        with monitor.stage(f"scoring {name}", len(members)) as tick:
            scores = _score_all(top, seen[0], choosing, members, mesh, tick)
        best = np.lexsort((-scores, sizes < POOLED))[:SHOWN]
        found = describe(responses_of(top, seen[1], members[best]), reporting)
        for cell, entry in zip(best.tolist(), found, strict=True):
            own = members[cell, : sizes[cell]]
            entry |= {
                "cell": cell,
                "members": own.tolist(),
                "on_choosing_half": float(scores[cell]),
            }
        if sizes[best[0]] > 1:
            alone = responses_of(top, seen[1], members[best[0], : sizes[best[0]], None])
            found[0]["best_member"] = float(metrics.average_precision(alone, reporting).max())
        result["layers"][name] = {"cells": len(members), "best": found}
    return result


def path_of(run: storage.PathLike, name: str) -> Any:
    require(
        re.fullmatch(r"\w[\w .+-]*", name),
        f"the name is {name!r}; use letters, digits, and - _ . or spaces",
    )
    return storage.locate(run) / "probes" / f"{name}.json"


def save(run: storage.PathLike, name: str, result: dict[str, Any]) -> None:
    hosts.on_first(lambda: storage.write_json(path_of(run, name), result))


def rows(result: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    """The lines of a table like the paper's Table 1: what was measured, and its entry."""
    lines = [(name, entries[0]) for name, entries in result.get("controls", {}).items()]
    for name, layer in result["layers"].items():
        best = layer["best"][0]
        members = f", {len(best['members'])} members" if name.startswith("complex") else ""
        lines.append((f"Best of {layer['cells']:,} in {name} (cell {best['cell']}{members})", best))
    return lines


def summary(result: dict[str, Any]) -> str:
    lines = [f"Average precision on the reporting half, where chance is {result['chance']:.3f}:"]
    for name, entry in rows(result):
        low, high = entry["interval"]
        lines.append(f"  {entry['average_precision']:.3f}  ({low:.3f} to {high:.3f})  {name}")
    return "\n".join(lines)
