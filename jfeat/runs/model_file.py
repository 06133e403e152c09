"""A network as named arrays and a JSON description, and as a safetensors file.

docs/model-format.md describes the format. Every released version must keep loading.
"""

import dataclasses
import hashlib
import json
from typing import Any

import numpy as np
import safetensors.numpy

from jfeat import outputs, patches, storage
from jfeat.errors import InputError, reading, require
from jfeat.grouping import Groups
from jfeat.network import Field, Network, make_layer
from jfeat.parallel import files, hosts
from jfeat.whitening import Whitener

VERSION = 2  # a model that uses nothing new is still written as version 1
NAME = "model.safetensors"

Arrays = dict[str, np.ndarray]


def flatten(network: Network) -> tuple[Arrays, dict[str, Any]]:
    arrays: Arrays = {}
    for number, layer in enumerate(network.layers, 1):
        require(
            isinstance(layer.activation, str),
            f"layer {number}'s activation is a function, and a model file holds no code; "
            "save it with a named activation, and put yours back after loading",
        )
        named = {**layer.whitener._asdict(), "filters": layer.filters}
        named |= {"members": layer.groups.members} if layer.groups else {}
        arrays |= {f"layer{number}.{name}": np.asarray(array) for name, array in named.items()}
    layers = [
        {**dataclasses.asdict(one.field), "activation": one.activation} for one in network.layers
    ]
    plain = all(one.groups and one.activation in ("abs", "linear") for one in network.layers)
    for described, layer in zip(layers, () if plain else network.layers, strict=False):
        described |= {"threshold": layer.threshold, "grouped": layer.groups is not None}
    return arrays, {
        "version": 1 if plain else VERSION,
        "crop": network.crop,
        "channels": network.channels,
        "layers": layers,
    }


def _sound(condition: object, fault: str) -> None:
    if not condition:
        raise ValueError(fault)


def _check(own: Arrays, field: Field, side: int, channels: int) -> None:
    """That one layer's arrays fit each other and the map below them."""
    sizes = field.size, field.stride, side, channels
    _sound(all(type(size) is int and 0 < size < 2**16 for size in sizes), "a size is wrong")
    _sound(field.size <= side, "a patch is larger than its input")
    _sound(0 <= field.eps < 2**31 and 0 < field.power < 2**31, "eps or power is wrong")
    d, (k, m) = field.size**2 * channels, own["filters"].shape
    for name, shape in {
        "mean": (d,),
        "matrix": (d, m),
        "inverse": (m, d),
        "filters": (k, m),
    }.items():
        a = own[name]
        _sound(a.shape == shape and a.size, f"{name} has shape {a.shape}, not {shape}")
        _sound(a.dtype.kind == "f" and np.isfinite(a).all(), f"{name} is not all finite floats")


def _groups(members: Any, k: int) -> Groups:
    _sound(members.dtype.kind == "i" and members.ndim == 2 and members.size, "members is no table")
    _sound(members.min() >= -1 and members.max() < k, "a group's members are out of range")
    used = members >= 0
    _sound(used[:, 0].all() and (used[:, :-1] >= used[:, 1:]).all(), "a group has gaps")
    return Groups(members, np.zeros(len(members), bool), k)


def unflatten(arrays: Arrays, description: dict[str, Any]) -> Network:
    require(
        description["version"] <= VERSION,
        f"it has format version {description['version']} and this jfeat reads up to {VERSION}; "
        "upgrade jfeat",
    )
    network = Network(crop=description["crop"], channels=description["channels"])
    side, channels = network.crop, network.channels
    for number, layer in enumerate(description["layers"], 1):
        own: dict[str, Any] = {
            name: arrays[f"layer{number}.{name}"] for name in (*Whitener._fields, "filters")
        }
        field = Field(layer["size"], layer["stride"], layer["eps"], layer["power"])
        _check(own, field, side, channels)
        parts = field, Whitener(*(own[name] for name in Whitener._fields)), own["filters"]
        how = {"activation": layer["activation"], "threshold": layer.get("threshold", 0.0)}
        made, side = (
            make_layer(*parts, **how),
            patches.positions(side, size=field.size, stride=field.stride),
        )
        channels = made.cells
        if layer.get("grouped", True):
            groups = _groups(arrays[f"layer{number}.members"], channels)
            made, channels = make_layer(*parts, groups, **how), len(groups.members)
        network = network.stack(made)
    return network


def pack(arrays: Arrays, description: dict[str, Any]) -> bytes:
    arrays = {
        name: np.asarray(array, order="C") for name, array in arrays.items()
    }  # or it saves wrong values
    return safetensors.numpy.save(arrays, {"jfeat": json.dumps(description)})


def _header(data: bytes) -> dict[str, Any]:
    return json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])


def pieces(arrays: Arrays, description: dict[str, Any]) -> files.Pieces:
    """`pack` without a copy of the arrays: its header for empty ones, given their real sizes."""
    header, end = _header(pack({name: a[:0] for name, a in arrays.items()}, description)), 0
    ordered = {name: np.ascontiguousarray(arrays[name]) for name in header if name in arrays}
    for name, a in ordered.items():
        header[name] |= {"shape": a.shape, "data_offsets": (end, end + a.nbytes)}
        end += a.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    values = (a.reshape(-1).view(np.uint8).data for a in ordered.values())
    return [len(text).to_bytes(8, "little") + text, *values]


def unpack(data: bytes) -> tuple[Arrays, dict[str, Any]]:
    return safetensors.numpy.load(data), json.loads(_header(data)["__metadata__"]["jfeat"])


def checksum(network: Network) -> str:
    return hashlib.sha256(pack(*flatten(network))).hexdigest()[:24]


def _file(path: storage.PathLike) -> Any:
    place = storage.locate(path)
    return place if place.suffix == ".safetensors" else place / NAME


def save(network: Network, path: storage.PathLike) -> None:
    """Write a network into a run folder, or to a `.safetensors` file."""
    outputs.write(_file(path), pack(*flatten(network)))


def save_together(network: Network, path: storage.PathLike) -> None:
    """`save`, by all processes of a job."""
    hosts.on_first(lambda: outputs.check(_file(path)))
    files.write_together(_file(path), pieces(*flatten(network)))


def _read(path: storage.PathLike) -> bytes:
    file = _file(path)
    if not file.exists():
        begun = (file.parent / "config.json").exists()
        remedy = (
            "run its train command again to finish it"
            if begun
            else "give the folder of a finished run"
        )
        raise InputError(f"there is no model in {path}; {remedy}")
    with reading(file, "copy it again"), storage.open_file(file) as opened:
        return opened.read()


def load(path: storage.PathLike) -> Network:
    """The network in a run folder or a `.safetensors` file. No code in the file is run."""
    data = hosts.on_first(lambda: _read(path))
    with reading(_file(path), "copy it again"):
        return unflatten(*unpack(data))
