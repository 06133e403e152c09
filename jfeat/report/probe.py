"""Finding the cells that detect a class: chosen on one half of a probe set, scored on the other."""

import functools
import re
from pathlib import PurePath
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, PartitionSpec

from jfeat import activations, grouping, metrics, outputs, storage
from jfeat.arrays import ceil_div, even_tile, map_tiles, matmul
from jfeat.errors import reading, require
from jfeat.inference import cells
from jfeat.inference.detection import Detector
from jfeat.inference.encoding import seen_by
from jfeat.monitor import Monitor
from jfeat.network import Layer, Network, cells_from, check_images, locate, scores_of
from jfeat.parallel import hosts
from jfeat.parallel import mesh as meshes
from jfeat.parallel.mesh import BY_DATA, BY_MODEL, DATA, MODEL, WHOLE
from jfeat.report.probe_set import ProbeSet

SHOWN = 5  # cells of each layer whose curves are kept
POOLED = 3  # members that a complex cell needs to be chosen, if any has that many
RANKED = 480  # cells of each layer whose scores on the choosing half are kept
# Cells that a look at a part of the choosing half lets through, and the positives in that part.
SCREENS = ((16_384, 200), (2048, 1000))
RESAMPLES = 200
FLOOR = 0.96  # the share of negatives that stay below a detector's floor


@jax.jit
def respond(layer: Layer, seen: Array, which: Array) -> Array:
    """[n, cells]: the largest response over positions of some groups of a `cut_down` layer."""
    assert layer.groups
    members = layer.groups.members[which]

    def of_cells(cells: Array) -> Array:
        a = matmul(layer.filters[cells], seen.reshape(-1, seen.shape[2]).T)
        a = activations.whole(layer.activation, layer.threshold)(a)
        return a.reshape(len(cells), *seen.shape[:2]).max(axis=2)

    def of_images(seen: Array) -> Array:
        a = cells_from(
            layer, False, scores_of(layer, layer.filters, seen.reshape(-1, seen.shape[2]))
        )
        return grouping.pool_rows(members, a.reshape(*seen.shape[:2], -1).max(axis=1).T).T

    if layer.alone:
        return grouping.pooled(members, of_cells).T
    return map_tiles(of_images, seen, max(1024 // seen.shape[1], 1))


def responses_of(layer: Layer, seen: np.ndarray, members: np.ndarray) -> np.ndarray:
    """`respond` for a few cells, with only their filters on the device."""
    return np.asarray(respond(cells.cut_down(layer, members), seen, np.arange(len(members))))


@functools.cache
def _scorer(mesh: Mesh) -> Any:
    def score(layer: Layer, seen: Array, labels: Array, tile: Array) -> Array:
        responses = respond(meshes.unwrap(layer), seen, tile[0])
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


def _screened(
    layer: Layer, seen: np.ndarray, labels: np.ndarray, members: np.ndarray, mesh: Mesh, tick: Any
) -> np.ndarray:
    """`_score_all`, with -1 for the cells that parts of the patches show to be far from best."""
    shuffled, left = np.random.default_rng(0).permutation(len(labels)), np.arange(len(members))
    for kept, positives in SCREENS:
        every = int(labels.sum()) // positives
        if len(left) > 2 * kept and every >= 2:
            part = np.concatenate([shuffled[labels[shuffled] == kind][::every] for kind in (0, 1)])
            rough = _score_all(layer, seen[part], labels[part], members[left], mesh, tick)
            left = left[np.lexsort((-rough, (members[left] >= 0).sum(axis=1) < POOLED))[:kept]]
            tick = lambda count: None  # noqa: E731
    scores = np.full(len(members), -1, np.float32)
    scores[left] = _score_all(layer, seen, labels, members[left], mesh, tick)
    return scores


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
    names = network.names_of(-1) if layer is None else [layer]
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
            scores = _screened(top, seen[0], choosing, members, mesh, tick)
        best = np.lexsort((-scores, sizes < POOLED))[:SHOWN]
        found = describe(responses_of(top, seen[1], members[best]), patches)
        chosen = responses_of(top, seen[0], members[best]).T
        for cell, entry, responses in zip(best.tolist(), found, chosen, strict=True):
            own = members[cell, : sizes[cell]]
            entry |= {
                "cell": cell,
                "members": own.tolist(),
                "on_choosing_half": float(scores[cell]),
                "floor": float(np.quantile(responses[~choosing], FLOOR)),
                "typical": float(np.median(responses[choosing])),
            }
        if sizes[best[0]] > 1:
            alone = responses_of(top, seen[1], members[best[0], : sizes[best[0]], None])
            found[0]["best_member"] = float(metrics.average_precision(alone, reporting).max())
        ranked = np.argsort(-scores, kind="stable")[: min(RANKED, np.sum(scores != -1))].tolist()
        ranking = [[cell, round(float(scores[cell]), 4)] for cell in ranked]
        result["layers"][name] = {"cells": len(members), "best": found, "ranking": ranking}
    return result


def name_for(source: str) -> str:
    """The usual name of a probe with this file or folder."""
    return re.sub(r"\W+", "-", PurePath(source).stem).strip("-") or "probe"


def path_of(run: storage.PathLike, name: str) -> Any:
    return storage.locate(run) / "probes" / f"{outputs.checked_name(name)}.json"


def save(run: storage.PathLike, name: str, result: dict[str, Any]) -> None:
    hosts.on_first(lambda: outputs.write(path_of(run, name), outputs.signed_json(result)))


def ranking(layer: dict[str, Any]) -> list[tuple[int, float]]:
    """The cells of one layer of a result, with their scores on the choosing half, best first."""
    best = {entry["cell"]: float(entry["on_choosing_half"]) for entry in layer["best"]}
    scores = {cell: float(score) for cell, score in layer.get("ranking", ())} | best
    return sorted(scores.items(), key=lambda pair: -pair[1])


def saved(run: storage.PathLike, network: Network) -> dict[str, dict[str, Any]]:
    """A run's probes, by name."""
    found = {}
    for path in sorted((storage.locate(run) / "probes").glob("[!.]*.json")):
        with reading(path, "move it away, or probe again"):
            found[path.stem] = result = storage.read_json(path)
            summary(result), int(result["patches"])
            for name, layer in result["layers"].items():
                known = range(len(cells.members_of(network, name)))
                if any(cell not in known for cell, _ in ranking(layer)):
                    raise ValueError("it is of another model")
                for entry in layer["best"]:
                    np.array([entry.get(name, 0) for name in Detector._fields[2:]], float)
                    np.array(entry["precision"], float).reshape(100)
    return found


def named(run: storage.PathLike, network: Network, name: str | None) -> dict[str, Any]:
    """One of a run's probes, which needs no name if it is the only one."""
    probes = saved(run, network)
    require(probes, f"{run} has no probe to choose a cell; run jfeat probe first")
    name = next(iter(probes)) if name is None and len(probes) == 1 else name
    require(name in probes, f"give the name of one of {run}'s probes: {', '.join(probes)}")
    return probes[name or ""]


def detector(result: dict[str, Any], layer: str | None = None) -> Detector:
    """The cell that did best on a probe's choosing half, in `layer` or in any."""
    best = {name: own["best"][0] for name, own in result["layers"].items()}
    require(layer in (None, *best), f"the probe has no {layer}; choose from {', '.join(best)}")
    require(
        all("floor" in entry for entry in best.values()),
        "the probe does not record its cells' responses; run jfeat probe again",
    )
    layer = layer or max(best, key=lambda name: best[name]["on_choosing_half"])
    return Detector(layer, *(best[layer][name] for name in Detector._fields[1:]))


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
