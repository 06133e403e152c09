"""Encoding many images on a mesh, and whole sources into a file."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from jfeat import outputs, storage
from jfeat.arrays import even_tile
from jfeat.clustering.sweeps import in_order
from jfeat.data import sharing, store
from jfeat.data.images import Geometry
from jfeat.data.npy import write_header
from jfeat.data.sources import Manifest, list_images
from jfeat.errors import require
from jfeat.inference import cells
from jfeat.monitor import Monitor
from jfeat.network import Layer, Network, forward, input_shape, locate, whitened
from jfeat.parallel import hosts
from jfeat.parallel import mesh as meshes
from jfeat.parallel.files import file_on_first
from jfeat.parallel.mesh import BY_BOTH, BY_DATA, BY_MODEL, DATA, MODEL, WHOLE


def in_batches(
    mesh: Mesh, run: Callable[[Array], Array], images: Any, rows: np.ndarray, width: int
) -> Iterator[np.ndarray]:
    """`run(images[rows])` a batch at a time, if each image gives `width` values."""
    size = even_tile(len(rows), mesh.size * min(max(2**22 // width, 64), 4096), mesh.size)

    def of_batch(start: int) -> np.ndarray:
        batch = meshes.deal(mesh, images[np.resize(rows[start : start + size], size)])
        return meshes.to_host(mesh, run(batch))[: min(size, len(rows) - start)]

    return in_order(of_batch, range(0, len(rows), size), mesh)


@functools.cache
def _seer(mesh: Mesh) -> Callable[..., Array]:
    def see(network: Network, x: Array) -> Array:
        return whitened(network, x, len(network.layers) - 1)

    return meshes.spread(mesh, see, (WHOLE, BY_BOTH), BY_BOTH)


def seen_by(network: Network, name: str, images: np.ndarray, mesh: Mesh) -> np.ndarray:
    """The images as a layer's filters see them: [n, positions, m]."""
    index, _ = locate(network, name)
    below, top = network.lowest(index), network.layers[index]
    bare = below.stack(cells.cut_down(top, np.zeros((1, 1), np.int32)))
    run = functools.partial(_seer(mesh), meshes.replicate(mesh, bare))
    width = input_shape(below, top.field)[0] * top.filters.shape[1]
    return np.concatenate(list(in_batches(mesh, run, images, np.arange(len(images)), width)))


@functools.cache
def _encoder(mesh: Mesh, pool: bool) -> Callable[..., Array]:
    def encode(below: Network, top: Layer, x: Array) -> Array:
        maps = forward(below.stack(meshes.unwrap(top)), x, pool_last=pool)
        return maps.reshape(len(x), -1, maps.shape[-1])

    return meshes.spread(mesh, encode, (WHOLE, BY_MODEL, BY_DATA), PartitionSpec(DATA, None, MODEL))


def encoded(
    mesh: Mesh, network: Network, name: str | None, images: Any, rows: np.ndarray
) -> Iterator[np.ndarray]:
    """`encode(network, images[rows], name)` in batches; images and cells each take an axis."""
    (index, pool), members = locate(network, name), cells.members_of(network, name)
    below, top = network.lowest(index), network.layers[index]
    given = meshes.replicate(mesh, below), cells.share_out(mesh, top, members)
    width = input_shape(below, top.field)[0] * len(members)
    run = functools.partial(_encoder(mesh, pool or not top.alone), *given)
    for batch in in_batches(mesh, run, images, rows, width):
        yield np.ascontiguousarray(batch[:, :, : len(members)]).reshape(len(batch), -1)


def decode_all(
    manifest: Manifest, geometry: Geometry, monitor: Monitor
) -> tuple[store.Store, np.ndarray]:
    """Every image's thumbnail, and the numbers of the usable ones. The others are named."""
    decoded, _ = sharing.decode(manifest, np.arange(len(manifest)), geometry, monitor, keep=False)
    account = store.account_for(manifest, decoded.facts, decoded.faults)
    store.require_usable(manifest, decoded.facts, account)
    if hosts.is_first():
        account.announce()
    return decoded, np.flatnonzero(decoded.shapes[:, 0])


def encode_to_file(
    network: Network,
    sources: Any,
    out: storage.PathLike,
    *,
    layer: str | None = None,
    mesh: meshes.MeshLike = None,
    progress: bool = False,
) -> storage.PathLike:
    """Write a row for the central square of each image, and return the file of the rows' names."""
    locate(network, layer)
    require(str(out).endswith(".npy"), f"{out} must be a file whose name ends in .npy")
    mesh, monitor, side = meshes.make_mesh(mesh), Monitor(progress), network.crop
    manifest, names = (
        list_images(sources, together=True),
        storage.locate(out).with_suffix(".names.json"),
    )
    out = storage.locate(out)
    with hosts.entered_on_first(outputs.claimed([out, names], manifest.specs)):
        geometry = Geometry(side, side, side, network.channels)
        decoded, usable = decode_all(manifest, geometry, monitor)
        with monitor.stage("encoding", len(usable)) as tick, file_on_first(out) as file:
            for index, batch in enumerate(encoded(mesh, network, layer, decoded.pixels, usable)):
                if index == 0:
                    write_header(file, np.float32, (len(usable), batch.shape[1]))
                file.write(batch.data)
                tick(len(batch))
        text = outputs.signed_json([manifest.names[i] for i in usable])
        hosts.on_first(lambda: storage.write(names, text))
    return names
