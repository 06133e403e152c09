"""What a config implies for each layer's sizes, and whether it can work."""

import dataclasses
import math
from typing import Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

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
}


class Sizes(NamedTuple):
    positions: int  # patches in a crop
    d: int  # values in a patch
    m: int  # values once it is whitened


def _check_values(layer: LayerConfig) -> None:
    hints = get_type_hints(LayerConfig)
    for name, value in dataclasses.asdict(layer).items():
        kind: Any = hints[name]
        if get_origin(kind) is Literal:
            require(value in get_args(kind), f"{name} is {value!r}; choose from {get_args(kind)}")
        elif value is not None and name in _AT_LEAST:
            whole = int in (kind, *get_args(kind))
            require(not whole or isinstance(value, int), f"{name} is {value}; give a whole number")
            require(
                _AT_LEAST[name] <= value < math.inf,
                f"{name} is {value}; choose {_AT_LEAST[name]} or more",
            )
    require(0 < layer.power <= 4, f"power is {layer.power}; choose one above 0 and up to 4")
    require(0 <= layer.overlap <= 1, f"overlap is {layer.overlap}; choose 0 to 1")
    require(layer.tau_quantile <= 1, f"tau_quantile is {layer.tau_quantile}; choose 0 to 1")
    require(
        layer.groups <= layer.cells,
        f"groups is {layer.groups}; choose at most {layer.cells}, the cells",
    )


def layer_sizes(config: Config) -> list[Sizes]:
    """Each layer's sizes, or an error that names the setting at fault."""
    require(config.layers, "there are no layers; give at least one")
    require(0 <= config.seed < 2**32, f"seed is {config.seed}; choose 0 to {2**32 - 1}")
    require(config.frame_rate > 0, f"frame_rate is {config.frame_rate}; choose a positive one")
    require(
        1 <= config.crop <= min(config.thumbnail),
        f"crop is {config.crop}; choose 1 to {min(config.thumbnail)}, or a larger thumbnail",
    )
    side, channels, sizes = config.crop, config.channels, []
    for index, layer in enumerate(config.layers):
        try:
            _check_values(layer)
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
        channels = layer.groups
    return sizes
