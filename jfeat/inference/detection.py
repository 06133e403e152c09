"""One cell over whole pictures, at every place and scale."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jfeat.clustering.sweeps import prefetched
from jfeat.data import images
from jfeat.data.sources import Manifest, list_images
from jfeat.devices import cores
from jfeat.errors import InputError, reason, require
from jfeat.inference import boxes, cells, pyramid
from jfeat.maps import feature_map
from jfeat.monitor import Monitor
from jfeat.network import Network, locate
from jfeat.parallel import hosts

MIN_SCORE = 0.01

Hits = list[dict[str, Any]]


class Detector(NamedTuple):
    """A cell, and the responses that a probe saw from it."""

    layer: str
    cell: int
    floor: float  # few windows without the object exceed this
    typical: float  # of those with it


@functools.partial(jax.jit, static_argnames="step")
def _scan(network: Network, canvas: Array, step: int) -> Array:
    found = feature_map(network, canvas[None], layer=network.names[-1], stride=step)
    return found[0].max(axis=2)


def decoded(
    manifest: Manifest, numbers: np.ndarray, channels: int
) -> Iterator[tuple[int, np.ndarray | str]]:
    """Each image's number, with all of its pixels or the reason why there are none."""

    def decode(item: tuple[int, Any]) -> tuple[int, np.ndarray | str]:
        try:
            if isinstance(item[1], Exception):
                raise item[1]
            return item[0], images.whole(item[1], channels)
        except Exception as error:  # decoders raise many kinds
            return item[0], reason(error)

    items = ((offset + i, raw) for offset, job in manifest.jobs(numbers) for i, raw in job)
    with warnings.catch_warnings(action="ignore"):  # about metadata that is not used
        yield from prefetched(decode, items, min(jax.local_device_count(), cores()))


def _scanned(
    network: Network, detector: Detector, pictures: Any, smallest: float, least: float
) -> Iterator[tuple[int, Hits]]:
    """The hits in numbered pictures, as each is finished. Canvases go to the devices in turn."""
    index, first = locate(network, detector.layer)[0], network.layers[0].field.stride
    members = cells.members_of(network, detector.layer)[[detector.cell]]
    few = network.lowest(index).stack(cells.cut_down(network.layers[index], members))
    grid = pyramid.Grid(network.crop, first * max(round(network.crop / 6 / first), 1))
    devices = jax.local_devices()
    placed = [jax.device_put(few, device) for device in devices]
    # So that a score depends little on the cell's scale, or on how close windows lie.
    unit = grid.step / grid.crop / max(detector.typical - detector.floor, 1e-6)
    too_small: list[int] = []

    def pieces() -> Iterator[pyramid.Piece]:
        for number, pixels in pictures:
            own = pyramid.pieces_of(number, pixels, grid, smallest)[1]
            too_small.extend([number] * (not own))
            yield from own

    def scan(job: tuple[pyramid.Layout, Network]) -> list[tuple[pyramid.Pyramid, np.ndarray]]:
        layout, few = job
        responses = np.asarray(_scan(few, pyramid.paint(layout, grid, network.channels), grid.step))
        found = []
        for piece, row, column in layout:
            own = responses[row : row + piece.rows, column : column + piece.columns]
            i, j = np.nonzero(own > detector.floor)
            step, side = grid.step * piece.zoom, np.full(len(i), grid.crop * piece.zoom)
            columns = piece.left + j * step, piece.top + i * step, side, own[i, j] - detector.floor
            found.append((piece.pyramid, np.column_stack(columns)))
        return found

    jobs = zip(pyramid.layouts(pieces(), grid), itertools.cycle(placed))
    workers = min(cores(), 8) if len(devices) == 1 else 2 * len(devices)
    for picture, windows in itertools.chain.from_iterable(prefetched(scan, jobs, workers)):
        picture.found.append(windows)
        picture.left -= 1
        if not picture.left:
            windows = np.concatenate(picture.found)
            windows = windows[np.lexsort(windows.T[:3])]  # whichever canvases they were on
            votes = np.square(unit * windows[:, 3])  # or wide, faint responses would win
            found = zip(*boxes.merged(windows[:, :3], votes, least), strict=True)
            yield (
                picture.number,
                [
                    {"box": box[[0, 1, 2, 2]].round(1).tolist(), "score": round(float(score), 4)}
                    for box, score in found
                ],
            )
    yield from ((number, []) for number in too_small)


def detect(
    network: Network,
    detector: Detector,
    sources: Any,
    *,
    smallest: float | None = None,
    min_score: float = MIN_SCORE,
    progress: bool = False,
) -> dict[str, Hits]:
    """Each image's hits, best first: a "box" [x, y, width, height] in its pixels, and a "score".

    `smallest` is the side of the smallest box to look for; by default, the network's input.
    """
    smallest = network.crop if smallest is None else smallest
    require(
        network.crop / 4 <= smallest < np.inf,
        f"smallest is {smallest:g}; choose {network.crop / 4:g} pixels or more",
    )
    require(0 <= min_score < np.inf, f"min_score is {min_score}; choose 0 or more")
    manifest, faults = list_images(sources), {}
    numbers = np.array_split(np.arange(len(manifest)), jax.process_count())[jax.process_index()]
    with Monitor(progress and hosts.is_first()).stage("detecting", len(numbers)) as tick:

        def usable() -> Iterator[tuple[int, np.ndarray]]:
            for number, pixels in decoded(manifest, numbers, network.channels):
                if isinstance(pixels, str):
                    faults[manifest.names[number]] = pixels
                else:
                    yield number, pixels
                tick()

        found = list(_scanned(network, detector, usable(), smallest, min_score))
    found = sorted(pair for host in hosts.collect(found) for pair in host)
    faults = {name: why for host in hosts.collect(faults) for name, why in host.items()}
    if not found:
        raise InputError("no image is usable; {}: {}".format(*min(faults.items())))
    if hosts.is_first():
        account = manifest.account
        dataclasses.replace(account, images=len(found), unused=account.unused | faults).announce()
    return {manifest.names[number]: hits for number, hits in found}
