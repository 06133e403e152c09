"""Decoding as a job of all hosts. Each image has one reader, who sends its thumbnail on."""

import tempfile

import numpy as np

from jfeat import cache
from jfeat.data import store
from jfeat.data.images import Geometry
from jfeat.data.source import JOB
from jfeat.data.sources import Manifest
from jfeat.data.store import Store
from jfeat.monitor import Monitor, Tick
from jfeat.parallel import hosts

PARCELS = 2**25  # bytes that a host sends at once


def _readers(manifest: Manifest, wanted: list[np.ndarray]) -> np.ndarray:
    """Each image's host: the one that fetched it, or else by turns those that want it."""
    count, readers = np.zeros(len(manifest), np.int32), manifest.readers.copy()
    wanted = [numbers[numbers >= 0] for numbers in wanted]
    for numbers in wanted:
        count[numbers] += 1
    turn = np.arange(len(manifest)) // min(JOB, len(manifest) // len(wanted) or 1) % count.clip(1)
    for host, numbers in enumerate(wanted):
        readers[numbers[(turn[numbers] == 0) & (readers[numbers] < 0)]] = host
        turn[numbers] -= 1
    return np.append(readers, -1)  # the last stands for -1


def _traded(
    pixels: np.ndarray, own: np.ndarray, wanted: list[np.ndarray], readers: np.ndarray, tick: Tick
) -> np.ndarray:
    """The thumbnails that this host wants, given `pixels` of the increasing numbers `own`."""
    index, count = hosts.place()
    cache.require_room(len(wanted[index]) * pixels[0].nbytes, "the thumbnails")
    with tempfile.TemporaryFile(dir=cache.folder()) as file:
        traded = np.memmap(file, np.uint8, "w+", shape=(len(wanted[index]), *pixels.shape[1:]))
    sent = [np.searchsorted(own, numbers[readers[numbers] == index]) for numbers in wanted]
    due = [np.flatnonzero(readers[wanted[index]] == host) for host in range(count)]
    most = max(hosts.collect(max(map(len, sent))))
    size = max(min(PARCELS // (count * pixels[0].nbytes), most), 1)
    for start in range(0, most, size):
        parcels = np.zeros((count, size, *pixels.shape[1:]), np.uint8)
        for parcel, rows in zip(parcels, sent, strict=True):
            parcel[: len(rows[start : start + size])] = pixels[rows[start : start + size]]
        for parcel, rows in zip(hosts.trade(parcels), due, strict=True):
            traded[rows[start : start + size]] = parcel[: len(rows[start : start + size])]
        tick(0)
    return traded


def decode(
    manifest: Manifest, numbers: np.ndarray, geometry: Geometry, monitor: Monitor, *, keep: bool
) -> tuple[Store, np.ndarray]:
    """`store.decode` of this host's `numbers`, with all hosts' faults; and every image's facts."""
    wanted = [np.frombuffer(data, numbers.dtype) for data in hosts.collect_bytes(numbers.tobytes())]
    readers, index = _readers(manifest, wanted), hosts.place()[0]
    alone = all(np.isin(readers[each], (host, -1)).all() for host, each in enumerate(wanted))
    alone |= keep and (manifest.readers < 0).all()  # what is kept need never be sent again
    own = numbers if alone else np.flatnonzero(readers == index)
    own = own if len(own) else np.array([-1])
    with monitor.stage("decoding", int((own >= 0).sum())) as tick:
        decoded = store.decode(manifest, own, geometry, tick, keep=keep)
        pixels = decoded.pixels if alone else _traded(decoded.pixels, own, wanted, readers, tick)
    facts = np.zeros(len(manifest) + 1, decoded.facts.dtype)  # the last stands for -1
    found = map(hosts.collect_bytes, (own.tobytes(), decoded.facts.tobytes()))
    for at, part in zip(*found, strict=True):
        facts[np.frombuffer(at, own.dtype)] = np.frombuffer(part, facts.dtype)
    faults = {name: why for host in hosts.collect(decoded.faults) for name, why in host.items()}
    return Store(pixels, facts[numbers], faults), facts[:-1]
