"""What a config implies for each layer's sizes, and whether it can work."""

import math
import numbers
from typing import Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

import numpy as np

from jfeat import patches, whitening
from jfeat.config import Config, LayerConfig
from jfeat.errors import InputError, require

_AT_LEAST = {
    **dict.fromkeys(
        ("size", "stride", "crops", "components", "cells", "groups", "seeds", "min_members"), 1
    ),
    **dict.fromkeys(
        ("norm_eps", "whiten_eps", "iterations", "damping", "tau", "tau_quantile", "delta"), 0
    ),
    "threshold": 0,
    "max_members": 1,
}


class Sizes(NamedTuple):
    positions: int  # patches in a crop
    d: int  # values in a patch
    m: int  # values once it is whitened


def _is_a(value: Any, kind: Any) -> bool:
    if get_origin(kind) is Literal:
        return value in get_args(kind)
    if get_origin(kind) is tuple:
        pair = isinstance(value, tuple | list) and len(value) == 2
        return pair and all(_is_a(side, int) for side in value)
    if get_args(kind):
        return any(_is_a(value, one) for one in get_args(kind))
    kinds = {int: numbers.Integral, float: numbers.Real, bool: bool | np.bool_ | int}
    return isinstance(value, kinds.get(kind, kind))


def _check_types(settings: Config | LayerConfig) -> None:
    for name, kind in get_type_hints(type(settings)).items():
        value = getattr(settings, name)
        if name != "layers" and not _is_a(value, kind):
            wanted = {
                float: "a number",
                bool: "true or false",
                tuple[int, int]: "two whole numbers",
            }
            remedy = f"give {wanted.get(float if kind == float | None else kind, 'a whole number')}"
            remedy = f"choose from {get_args(kind)}" if get_origin(kind) is Literal else remedy
            remedy += ', "all" or None' * (name == "groups")
            raise InputError(f"{name} is {value!r}; {remedy}")


def check_types(config: Config) -> None:
    _check_types(config)
    for index, layer in enumerate(config.layers):
        try:
            _check_types(layer)
        except InputError as error:
            raise InputError(f"layers.{index}: {error}") from None


def _check_values(layer: LayerConfig) -> None:
    _check_types(layer)
    for name, least in _AT_LEAST.items():
        value = getattr(layer, name)
        require(
            value in (None, "all") or least <= value < 2**31,
            f"{name} is {value}; choose {least} or more, below 2**31",
        )
    require(0 < layer.power <= 4, f"power is {layer.power}; choose one above 0 and up to 4")
    require(0 <= layer.overlap <= 1, f"overlap is {layer.overlap}; choose 0 to 1")
    require(layer.tau_quantile <= 1, f"tau_quantile is {layer.tau_quantile}; choose 0 to 1")
    require(
        layer.groups is None or layer.groups == "all" or layer.groups <= layer.simple_cells,
        f"groups is {layer.groups}; choose at most {layer.simple_cells}, the cells",
    )
    require(
        layer.groups != "all" or layer.selection != "random",
        'groups is "all", which needs the selection "distinct" or "nested"; or give a count',
    )
    require(
        layer.selection != "nested"
        or (layer.groups == "all" and layer.max_members in range(1, 33)),
        'the selection "nested" keeps a group for each member; '
        'give groups "all" and max_members of 32 or fewer',
    )
    require(
        layer.min_members <= (layer.max_members or layer.min_members),
        f"max_members is {layer.max_members}; choose at least min_members, {layer.min_members}",
    )


def check_images(config: Config) -> None:
    """The settings that decide the crops."""
    _check_types(config)
    require(0 <= config.seed < 2**32, f"seed is {config.seed}; choose 0 to {2**32 - 1}")
    require(
        0 < config.frame_rate < math.inf,
        f"frame_rate is {config.frame_rate}; choose a positive one",
    )
    require(
        1 <= config.crop <= min(config.thumbnail),
        f"crop is {config.crop}; choose 1 to {min(config.thumbnail)}, or a larger thumbnail",
    )


def layer_sizes(config: Config) -> list[Sizes]:
    """Each layer's sizes, or an error that names the setting at fault."""
    require(config.layers, "there are no layers; give at least one")
    check_images(config)
    side, channels, sizes = config.crop, config.channels, []
    for index, layer in enumerate(config.layers):
        try:
            _check_values(layer)
            require(
                layer.groups != "all" or index == len(config.layers) - 1,
                'groups is "all", but the layer above needs a fixed input; give a count',
            )
            side = patches.positions(side, size=layer.size, stride=layer.stride or layer.size)
            d, rows = layer.size**2 * channels, layer.crops * side**2
            require(d > 1, "a patch of one value is 0 once normalised; choose a larger size")
            whitening.check_dimensions(d)
            require(
                rows >= layer.cells,
                f"{rows} rows cannot train {layer.cells} cells; add crops or drop cells",
            )
            require(
                rows < 2**31,
                f"{rows:,} rows are too many to count; use fewer than {2**31 // side**2:,} crops",
            )
        except InputError as error:
            raise InputError(f"layers.{index}: {error}") from None
        sizes.append(
            Sizes(side**2, d, min(layer.components or d, d) if layer.whiten == "pca" else d)
        )
        channels = layer.simple_cells if layer.groups in (None, "all") else int(layer.groups or 0)
    return sizes
