"""Batches kept in a nameless file. On a CPU, reading one back is far cheaper than encoding it."""

import contextlib
import os
import shutil
import tempfile
import weakref
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jfeat import cache
from jfeat.data.rows import Batch
from jfeat.parallel import mesh as meshes


class Spill:
    """Holds this process's share of equal batches, in up to half of the disk's free space."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh, self._shards = mesh, meshes.local_shards(mesh)
        self._file = tempfile.TemporaryFile(dir=cache.folder())  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._room = shutil.disk_usage(cache.folder()).free // (2 * jax.process_count())
        self._held: dict[int, np.dtype[Any]] = {}

    def put(self, slot: int, batch: Batch) -> None:
        size = batch[0].shape[0] // self._mesh.shape[meshes.DATA]
        layout = np.dtype(
            [("x", np.uint16, (size, batch[0].shape[1])), ("weights", np.float32, size)]
        )
        records = np.empty(len(self._shards), layout)
        if (slot + 1) * records.nbytes > self._room:
            return
        for name, array in zip(("x", "weights"), batch, strict=True):
            for piece in array.addressable_shards:
                place = self._shards.index((piece.index[0].start or 0) // size)
                records[name][place] = np.asarray(piece.data).view(records[name].dtype)
        with contextlib.suppress(OSError):  # the disk filled up after all: encode it again instead
            if (
                os.pwrite(self._file.fileno(), records.data, slot * records.nbytes)
                == records.nbytes
            ):
                self._held[slot] = layout

    def get(self, slot: int) -> Batch | None:
        if (layout := self._held.get(slot)) is None:
            return None
        length = len(self._shards) * layout.itemsize
        records = np.frombuffer(os.pread(self._file.fileno(), length, slot * length), layout)
        own = dict(zip(self._shards, records, strict=True))
        return meshes.shard_rows(
            self._mesh, lambda s: (own[s]["x"].view(jnp.bfloat16), own[s]["weights"])
        )
