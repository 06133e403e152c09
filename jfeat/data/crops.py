"""The endless stream of random crops that a run learns from, cut on the devices.

Images are put in a fixed shuffled order. Crop j is draw j // n of the image at place j % n, and
depends only on the seed, that place and that draw. Data shard s holds the places s, s + shards,
and so on, so each host decodes only its own images and no crop depends on the mesh.
"""

import functools
import hashlib
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jfeat import patches
from jfeat.arrays import ceil_div, map_tiles
from jfeat.config import Config
from jfeat.data import sharing, store
from jfeat.data.account import counted
from jfeat.data.images import Geometry
from jfeat.data.sources import list_images
from jfeat.devices import on_cpu
from jfeat.errors import require
from jfeat.monitor import Monitor
from jfeat.parallel import hosts
from jfeat.parallel import mesh as meshes
from jfeat.parallel.mesh import DATA, MeshLike


class Draws(NamedTuple):
    """Which crops to cut, sharded over the data axis."""

    pixels: Array  # [images, short, long, channels]: all of a shard's, or just these crops'
    rows: Array  # [n] into a shard's pixels
    shapes: Array  # [n, 2]; zeros where there is no crop
    places: Array  # [n]
    draws: Array  # [n]
    mirrored: Array  # [n]


def cut(key: Array, draws: Draws, size: int) -> Array:
    """A shard's crops [n, size, size, channels], in whole grey levels like any 8-bit image."""

    def box(shape: Array, place: Array, draw: Array) -> Array:
        return patches.random_box(
            jax.random.fold_in(jax.random.fold_in(key, place), draw), shape, size=size
        )

    def in_tile(tile: tuple[Array, Array, Array]) -> Array:
        rows, shapes, boxes = tile
        crops = patches.crop(draws.pixels[rows], boxes, size=size, shapes=shapes)
        return jnp.rint(crops).astype(jnp.uint8)

    lying = jnp.stack([draws.shapes.min(axis=1), draws.shapes.max(axis=1)], axis=1)
    boxes = jax.vmap(box)(lying, draws.places, draws.draws)
    crops = map_tiles(in_tile, (draws.rows, lying, boxes), 16 if on_cpu() else 8192)
    standing = draws.shapes[:, 0] > draws.shapes[:, 1]
    crops = jnp.where(standing[:, None, None, None], crops.swapaxes(1, 2), crops)
    return jnp.where(draws.mirrored[:, None, None, None] > 0, crops[:, :, ::-1], crops)


class Crops:
    """Decodes `sources` once, and draws crops of them on `mesh`.

    With `check`, it refuses sources that are not worth learning from, and logs its `account`.
    """

    def __init__(
        self,
        sources: Any,
        config: Config = Config(),
        mesh: MeshLike = None,
        monitor: Monitor | None = None,
        *,
        check: bool = True,
    ) -> None:
        self.mesh, self.monitor = meshes.make_mesh(mesh), monitor or Monitor()
        self.size, self.channels, self._mirror = config.crop, config.channels, config.mirror
        self.manifest = manifest = list_images(
            sources, frame_rate=config.frame_rate, together=True, tick=self.monitor.on_tick
        )
        self.key = np.asarray(
            jax.random.key_data(jax.random.fold_in(jax.random.key(config.seed), 0))
        )
        self.count, shards = len(manifest), self.mesh.shape[DATA]
        require(
            hosts.agree(self.count),
            "the hosts see different numbers of images; give each the same sources",
        )
        self.share = ceil_div(self.count, shards)
        order = np.random.RandomState(0).permutation(self.count)  # the stream that never changes
        order = np.pad(order, (0, self.share * shards - self.count), constant_values=-1)
        self._order = order
        self._own = meshes.local_shards(self.mesh)
        numbers = np.concatenate([order[shard::shards] for shard in self._own])
        geometry = Geometry(*sorted(config.thumbnail), config.crop, config.channels)  # type: ignore[call-arg]
        self.store, self.facts = sharing.decode(
            manifest, numbers, geometry, self.monitor, keep=True
        )
        self.account = store.account_for(manifest, self.facts, self.store.faults)
        if small := int(np.sum(self.facts["sides"][self._usable, 0] < self.size)):
            self.account.notes.append(
                f"{counted(small, 'image')} smaller than a {self.size}-pixel crop, and scaled up"
            )
        if check:
            store.require_usable(manifest, self.facts, self.account)
        if check and hosts.is_first():
            self.account.announce()

        self._pixels = None  # a CPU reads the store's pages as it needs them
        if (
            not meshes.is_cpu(self.mesh)
            and self.store.pixels[: self.share].nbytes < meshes.device_bytes(self.mesh) // 3
        ):
            self._pixels = meshes.shard_rows(
                self.mesh, lambda shard: self._of(shard, self.store.pixels)
            )

    @property
    def _usable(self) -> np.ndarray:
        return self.facts["shape"][:, 0] > 0

    @property
    def usable(self) -> int:
        return int(self._usable.sum())

    @property
    def checksum(self) -> str:
        """Of the thumbnails that crops are drawn from."""
        sums = np.where(self._usable, self.facts["checksum"], -1)
        return hashlib.sha256(sums.tobytes()).hexdigest()[:24]

    def leave_out(self, names: Container[str]) -> None:
        """Draw no crop of these images, as if they could not be read."""
        self.facts[[name in names for name in self.manifest.names]] = 0

    @property
    def device_bytes(self) -> int:
        """What the images take on each device."""
        return 0 if self._pixels is None else self._pixels.nbytes // self.mesh.shape[DATA]

    def _of(self, shard: int, array: np.ndarray) -> np.ndarray:
        start = self._own.index(shard) * self.share
        return array[start : start + self.share]

    def length(self, total: int) -> int:
        """How many draws each shard must make to cover the first `total` crops."""
        return total // self.count * self.share + ceil_div(
            total % self.count, self.mesh.shape[DATA]
        )

    def numbers(self, shard: int, start: int, size: int) -> np.ndarray:
        """The crop numbers of a shard's draws, or -1 where its images have run out."""
        draws, rows = np.divmod(np.arange(start, start + size), self.share)
        places = rows * self.mesh.shape[DATA] + shard
        return np.where(places < self.count, draws * self.count + places, -1)

    def draws(self, start: int, size: int, total: int) -> Draws:
        """Each shard's draws `start` to `start + size`, without crops past the first `total`."""

        def of_shard(shard: int) -> Any:
            numbers = self.numbers(shard, start, size)
            rows = np.arange(start, start + size) % self.share
            draws, places = np.divmod(np.maximum(numbers, 0), self.count)
            wanted = (numbers >= 0) & (numbers < total)
            shapes = self.facts["shape"][self._order[places]] * wanted[:, None]
            mirrored = (places + draws) % 2 * self._mirror
            pixels: Any = None
            if self._pixels is None:
                pixels, rows = self._of(shard, self.store.pixels)[rows], np.arange(size)
            columns: list[Any] = [
                a.astype(np.int32) for a in (rows, shapes, places, draws, mirrored)
            ]
            return Draws(pixels, *columns)

        found = meshes.shard_rows(self.mesh, of_shard)
        return found if self._pixels is None else found._replace(pixels=self._pixels)

    def in_order(self, start: int, size: int, *arrays: np.ndarray) -> list[np.ndarray]:
        """Arrays with a row for each of `draws(start, size, ...)`, in the crops' order."""
        numbers = np.concatenate(
            [self.numbers(s, start, size) for s in range(self.mesh.shape[DATA])]
        )
        order = np.argsort(numbers)[(numbers < 0).sum() :]
        return [array[order] for array in arrays]

    def first(self, count: int) -> np.ndarray:
        """The first `count` crops that `stream` gives."""
        found: list[np.ndarray] = []
        for batch, _ in self.stream((count // self.usable + 1) * self.count, min(count, 4096)):
            found.append(batch)
            if sum(map(len, found)) >= count:
                break
        return np.concatenate(found)[:count]

    def stream(self, total: int, size: int = 4096) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The first `total` crops: batches of uint8 [n, side, side, channels], and images."""
        size = min(size, self.length(total))
        for start in range(0, self.length(total), size):
            draws = self.draws(start, size, total)
            found = (_cutter(self.mesh, self.size)(self.key, draws), draws.shapes, draws.places)
            crops, shapes, places = self.in_order(start, size, *meshes.to_host(self.mesh, found))
            yield crops[shapes[:, 0] > 0], self._order[places[shapes[:, 0] > 0]]


@functools.cache
def _cutter(mesh: Mesh, size: int) -> Callable[[Any, Draws], Array]:
    return meshes.spread(
        mesh, functools.partial(cut, size=size), (meshes.WHOLE, meshes.BY_DATA), meshes.BY_DATA
    )
