"""A network as named arrays and a JSON description, and as a safetensors file.

docs/model-format.md describes the format. Every released version must keep loading.
"""

import dataclasses
import json
from typing import Any

import numpy as np
import safetensors.numpy

from jfeat import storage
from jfeat.errors import InputError, require
from jfeat.grouping import Groups
from jfeat.network import Field, Network, make_layer
from jfeat.parallel import hosts
from jfeat.whitening import Whitener

VERSION = 1
NAME = "model.safetensors"

Arrays = dict[str, np.ndarray]


def flatten(network: Network) -> tuple[Arrays, dict[str, Any]]:
    arrays: Arrays = {}
    for number, layer in enumerate(network.layers, 1):
        named = {
            **layer.whitener._asdict(),
            "filters": layer.filters,
            "members": layer.groups.members,
        }
        arrays |= {f"layer{number}.{name}": np.asarray(array) for name, array in named.items()}
    layers = [
        {**dataclasses.asdict(layer.field), "activation": layer.activation}
        for layer in network.layers
    ]
    return arrays, {
        "version": VERSION,
        "crop": network.crop,
        "channels": network.channels,
        "layers": layers,
    }


def unflatten(arrays: Arrays, description: dict[str, Any]) -> Network:
    require(
        description["version"] <= VERSION,
        f"it has format version {description['version']} and this jfeat reads up to {VERSION}; "
        "upgrade jfeat",
    )
    network = Network(crop=description["crop"], channels=description["channels"])
    for number, layer in enumerate(description["layers"], 1):
        own: dict[str, Any] = {
            name: arrays[f"layer{number}.{name}"]
            for name in (*Whitener._fields, "filters", "members")
        }
        groups = Groups(own["members"], np.zeros(len(own["members"]), bool), len(own["filters"]))  # type: ignore[arg-type]
        field = Field(**{name: value for name, value in layer.items() if name != "activation"})
        whitener = Whitener(*(own[name] for name in Whitener._fields))
        network = network.stack(
            make_layer(field, whitener, own["filters"], groups, activation=layer["activation"])
        )
    return network


def pack(arrays: Arrays, description: dict[str, Any]) -> bytes:
    arrays = {
        name: np.asarray(array, order="C") for name, array in arrays.items()
    }  # or it saves wrong values
    return safetensors.numpy.save(arrays, {"jfeat": json.dumps(description)})


def unpack(data: bytes) -> tuple[Arrays, dict[str, Any]]:
    arrays = safetensors.numpy.load(data)
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    return arrays, json.loads(header["__metadata__"]["jfeat"])


def _file(path: storage.PathLike) -> Any:
    place = storage.locate(path)
    return place if place.suffix == ".safetensors" else place / NAME


def save(network: Network, path: storage.PathLike) -> None:
    """Write a network into a run folder, or to a `.safetensors` file."""
    storage.write(_file(path), pack(*flatten(network)))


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
    return file.read_bytes()


def load(path: storage.PathLike) -> Network:
    """The network in a run folder or a `.safetensors` file. No code in the file is run."""
    data = hosts.on_first(lambda: _read(path))
    try:
        return unflatten(*unpack(data))
    except InputError as error:
        raise InputError(f"cannot load {path}: {error}") from None
    except (safetensors.SafetensorError, KeyError, ValueError, TypeError) as error:
        raise InputError(
            f"{_file(path)} is damaged or not a jfeat model ({error!r}); copy it again"
        ) from None
