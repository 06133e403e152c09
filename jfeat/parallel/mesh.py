"""The device mesh: rows are sharded over `data`, dictionaries over `model`."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jfeat.arrays import ceil_div
from jfeat.devices import memory
from jfeat.errors import InputError, require

DATA, MODEL = "data", "model"
WHOLE, BY_DATA, BY_MODEL = PartitionSpec(), PartitionSpec(DATA), PartitionSpec(MODEL)
BY_BOTH = PartitionSpec((DATA, MODEL))

T = TypeVar("T")
MeshLike = Mesh | str | tuple[int, int] | None


def parse_shape(shape: str) -> tuple[int, int]:
    parsed = re.fullmatch(r"([1-9]\d*)[xX×]([1-9]\d*)", shape)
    if not parsed:
        raise InputError(f"the mesh is {shape!r}; write it as DATAxMODEL, such as 4x1")
    return int(parsed[1]), int(parsed[2])


def make_mesh(shape: MeshLike = None) -> Mesh:
    """A mesh from "DATAxMODEL", a pair, or another mesh. By default, all devices share the rows.

    Another mesh's axes are taken in order, unless they are named "data" and "model".
    """
    if isinstance(shape, Mesh):
        require(shape.devices.ndim <= 2, f"the mesh has axes {shape.axis_names}; give one or two")
        devices = shape.devices.reshape(len(shape.devices), -1)
        devices = devices.T if shape.axis_names[0] == MODEL else devices
    else:
        found = jax.devices()
        data, model = parse_shape(shape) if isinstance(shape, str) else shape or (len(found), 1)
        require(
            data * model == len(found)
            or (0 < data * model < len(found) and jax.process_count() == 1),
            f"a {data}x{model} mesh needs {data * model} devices and there are {len(found)}; "
            f"try {len(found)}x1",
        )
        devices = np.array(found[: data * model]).reshape(data, model)
    return Mesh(devices, (DATA, MODEL), axis_types=(AxisType.Auto,) * 2)


def local_shards(mesh: Mesh, axis: str = DATA) -> list[int]:
    """The positions on an axis where this process has a device."""
    lines = mesh.devices if axis == DATA else mesh.devices.T
    return [i for i, line in enumerate(lines) if set(line) & set(mesh.local_devices)]


def shard_rows(mesh: Mesh, read: Callable[[int], Any], axis: str = DATA) -> Any:
    """Arrays whose rows on shard s are the host arrays `read(s)`, asked for local s only."""
    sharding = NamedSharding(mesh, PartitionSpec(axis))
    if mesh.size == 1:  # much quicker
        return jax.device_put(read(0), sharding)
    pieces = {shard: read(shard) for shard in local_shards(mesh, axis)}

    def join(*arrays: np.ndarray) -> Array:
        held, (rows, *rest) = dict(zip(pieces, arrays, strict=True)), arrays[0].shape
        return jax.make_array_from_callback(
            (rows * mesh.shape[axis], *rest),
            sharding,
            lambda index: held[((index and index[0].start) or 0) // rows],
        )

    return jax.tree.map(join, *pieces.values())


def padded(a: np.ndarray, rows: int) -> np.ndarray:
    return a if len(a) == rows else np.pad(a, [(0, rows - len(a))] + [(0, 0)] * (a.ndim - 1))


def deal(mesh: Mesh, tree: Any, size: int | None = None, axis: str = DATA) -> Any:
    """Rows that every process holds, padded with zeros to `size`, or to divide, on each shard."""

    def piece(a: np.ndarray, shard: int) -> np.ndarray:
        rows = size or ceil_div(len(a), mesh.shape[axis])
        return padded(a[shard * rows : (shard + 1) * rows], rows)

    return shard_rows(mesh, lambda shard: jax.tree.map(lambda a: piece(a, shard), tree), axis)


def place(mesh: Mesh, tree: Any, specs: Any) -> Any:
    """Put values that every process holds on the devices, each by its spec."""

    def put(spec: PartitionSpec, a: Any) -> Array:
        sharding = NamedSharding(mesh, spec)
        if isinstance(a, Array) and (not a.is_fully_addressable or not mesh.is_multi_process):
            return jax.device_put(a, sharding)
        a = np.asarray(a)
        return jax.make_array_from_callback(a.shape, sharding, a.__getitem__)

    return jax.tree.map(put, specs, tree)


def replicate(mesh: Mesh, tree: Any) -> Any:
    return place(mesh, tree, jax.tree.map(lambda _: WHOLE, tree))


def to_host(mesh: Mesh, tree: Any) -> Any:
    """NumPy copies of whole arrays, on every process."""
    if not all(getattr(a, "is_fully_addressable", True) for a in jax.tree.leaves(tree)):
        tree = jax.jit(_same, out_shardings=NamedSharding(mesh, WHOLE))(tree)
    return jax.tree.map(np.asarray, tree)


def _same(tree: T) -> T:
    return tree


def spread(mesh: Any, f: Callable[..., Any], inputs: Any, outputs: Any, **jit: Any) -> Any:
    """`f` on each device's shard, compiled."""
    return jax.jit(
        jax.shard_map(f, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False), **jit
    )


def wrap(tree: T) -> T:
    """Give per-device values the leading axis along which `spread` joins them."""
    return jax.tree.map(lambda a: a[None], tree)


def unwrap(tree: T) -> T:
    return jax.tree.map(lambda a: a[0], tree)


def is_cpu(mesh: Mesh) -> bool:
    return mesh.local_devices[0].platform == "cpu"


def device_bytes(mesh: Mesh) -> int:
    """The memory that one device can use. The mesh's CPU devices share the host's."""
    spare = jax.local_device_count() // len(mesh.local_devices) if is_cpu(mesh) else 1
    return memory() * spare
