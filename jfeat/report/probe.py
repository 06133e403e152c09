"""Finding the cells that detect a class: chosen on one half of a probe set, scored on the other."""

import functools
import re
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, PartitionSpec

from jfeat import grouping, metrics, outputs, storage
from jfeat.arrays import ceil_div, even_tile, matmul
from jfeat.errors import reading, require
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


def _resampled(labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """[RESAMPLES, groups]: how often each is drawn. Those with positives are drawn apart."""
    rng, positive = np.random.default_rng(0), np.bincount(groups, labels) > 0
    drawn = np.zeros((RESAMPLES, len(positive)), np.float32)
    for kind in (positive, ~positive):
        if count := int(kind.sum()):
            drawn[:, kind] = rng.multinomial(count, np.full(count, 1 / count), RESAMPLES)
    return drawn


def _interval(
    scores: np.ndarray, labels: np.ndarray, groups: np.ndarray, drawn: np.ndarray
) -> list[float]:
    """Of average precision, where a patch counts as often as its group is drawn."""
    order = np.argsort(-scores)
    ends = np.flatnonzero(np.diff(scores[order], append=np.nan) != 0)  # ties share a threshold
    groups, labels, found = groups[order], labels[order], []
    for counts in drawn:
        weights = counts[groups]
        seen, hits = (np.cumsum(a, dtype=float)[ends] for a in (weights, weights * labels))
        found.append(np.diff(hits, prepend=0) @ (hits / seen.clip(1)) / hits[-1])
    return np.quantile(found, [0.025, 0.975]).tolist()


def describe(responses: np.ndarray, patches: ProbeSet) -> list[dict[str, Any]]:
    """For each column of responses to the reporting half: average precision, its 95% interval,
    and precision at even recalls."""
    labels, groups = patches.labels[patches.split == 1], patches.sources(1)
    drawn = _resampled(labels, groups)
    curves = jax.device_get(metrics.precision_recall(responses, labels))
    described = []
    for i, score in enumerate(np.asarray(metrics.average_precision(responses, labels))):
        at = np.searchsorted(curves.recall[:, i], np.linspace(0.01, 1, 100) - 1e-6)
        described.append(
            {
                "average_precision": float(score),
                "interval": _interval(responses[:, i], labels, groups, drawn),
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
        found = describe(responses_of(top, seen[1], members[best]), patches)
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
    hosts.on_first(lambda: outputs.write(path_of(run, name), outputs.signed_json(result)))


def saved(run: storage.PathLike, network: Network) -> dict[str, dict[str, Any]]:
    """A run's probes, by name."""
    found = {}
    for path in sorted((storage.locate(run) / "probes").glob("[!.]*.json")):
        with reading(path, "move it away, or probe again"):
            found[path.stem] = result = storage.read_json(path)
            summary(result), int(result["patches"])
            for name, layer in result["layers"].items():
                for entry in layer["best"]:
                    if entry["cell"] not in range(len(cells.members_of(network, name))):
                        raise ValueError("it is of another model")
                    np.array(entry["precision"], float).reshape(100)
    return found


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
