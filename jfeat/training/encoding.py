"""Encoding many images on a mesh, and whole sources into a file."""

import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jfeat import storage
from jfeat.arrays import even_tile
from jfeat.data import store
from jfeat.data.images import Geometry
from jfeat.data.npy import write_header
from jfeat.data.sources import Manifest, list_images
from jfeat.errors import require
from jfeat.network import Network, encode, locate
from jfeat.training import hosts
from jfeat.training import mesh as meshes
from jfeat.training.crops import report_faults
from jfeat.training.monitor import Monitor


@functools.cache
def _spread(mesh: Mesh, f: Callable[..., Array], option: Any) -> Callable[..., Array]:
    return meshes.spread(
        mesh, lambda net, x: f(net, x, option), (meshes.WHOLE, meshes.BY_BOTH), meshes.BY_BOTH
    )


def in_batches(
    mesh: Mesh,
    f: Callable[..., Array],
    network: Network,
    images: Any,
    option: Any,
    rows: np.ndarray | None = None,
) -> Iterator[np.ndarray]:
    """`f(network, images[rows], option)` a batch at a time, each shared among all devices."""
    rows = np.arange(len(images)) if rows is None else rows
    one = jax.ShapeDtypeStruct((1, *images.shape[1:]), images.dtype)
    width = jax.eval_shape(lambda net, x: f(net, x, option), network, one).size
    size = even_tile(len(rows), mesh.size * min(max(2**22 // width, 64), 4096))
    network = meshes.replicate(mesh, network)
    for start in range(0, len(rows), size):
        batch = meshes.scatter(mesh, images[np.resize(rows[start : start + size], size)])
        yield meshes.to_host(mesh, _spread(mesh, f, option)(network, batch))[
            : min(size, len(rows) - start)
        ]


def decode_all(
    manifest: Manifest, geometry: Geometry, monitor: Monitor
) -> tuple[store.Store, np.ndarray]:
    """Every image's thumbnail, and the numbers of the usable ones. The others are named."""
    with monitor.stage("decoding", len(manifest)) as tick:
        decoded = store.decode(manifest, np.arange(len(manifest)), geometry, tick)
    faults = [*manifest.faults, *decoded.faults]
    manifest.require_usable(decoded.shapes[:, 0] > 0, faults)
    report_faults(faults)
    return decoded, np.flatnonzero(decoded.shapes[:, 0])


def encode_to_file(
    network: Network,
    sources: Any,
    out: Path,
    *,
    layer: str | None = None,
    mesh: meshes.MeshLike = None,
    progress: bool = False,
) -> Path:
    """Write a row for the central square of each image, and return the file of the rows' names."""
    locate(network, layer)
    manifest, mesh, monitor = list_images(sources), meshes.make_mesh(mesh), Monitor(progress)
    require(
        out.suffix == ".npy" and not out.is_dir(), f"{out} must be a file whose name ends in .npy"
    )
    require(
        os.path.abspath(out) not in manifest.specs, f"{out} is the source; choose another --out"
    )
    storage.check_writable(out.parent)
    side = network.crop
    decoded, usable = decode_all(manifest, Geometry(side, side, side, network.channels), monitor)
    names = out.with_suffix(".names.json")
    with monitor.stage("encoding", len(usable)) as tick, hosts.file_on_first(out) as file:
        for index, batch in enumerate(
            in_batches(mesh, encode, network, decoded.pixels, layer, usable)
        ):
            if index == 0:
                write_header(file, np.float32, (len(usable), batch.shape[1]))
            file.write(batch.data)
            tick(len(batch))
    hosts.on_first(lambda: storage.write_json(names, [manifest.names[i] for i in usable]))
    return names
