"""Settings in a file: TOML that someone wrote, or a run's config.json."""

import dataclasses
import difflib
import json
import tomllib
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from jfeat import storage
from jfeat.config import FIRST_LAYER, SECOND_LAYER, Config, LayerConfig
from jfeat.errors import InputError, reading, reason, require

VERSION = 3  # of config.json; docs/model-format.md describes each
# TOML has no None, so for these "none" is it.
_OPTIONAL = ("stride", "components", "groups", "seeds", "tau", "max_members")


class Recipe(NamedTuple):
    """What a file says. Only a run's config.json has more than settings."""

    config: Config = Config()
    sources: tuple[str, ...] = ()
    mesh: str | None = None
    reuse: str | None = None
    checksum: str | None = None  # of the images


def parsed(path: str) -> dict[str, Any]:
    parse = json.loads if path.lower().endswith(".json") else tomllib.loads
    try:
        with storage.open_file(storage.locate(path)) as file:
            data = file.read(2**26)
        found = parse(data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as that") from None
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"cannot read {path}: {reason(error)}") from None
    require(isinstance(found, dict), f"{path} holds no table of settings; give NAME = VALUE lines")
    return found


def check_name(name: str, known: Collection[str], within: str = "") -> None:
    near = difflib.get_close_matches(name, known, 1)
    remedy = f"did you mean {within}{near[0]}?" if near else f"choose from {', '.join(known)}"
    require(name in known, f"there is no setting {within}{name}; {remedy}")


def flattened(table: Mapping[str, Any], within: str = "") -> Iterator[tuple[str, Any]]:
    """Dotted names and their values.

    >>> dict(flattened({"frame-rate": 2, "layers": {"1": {"cells": 64}}}))
    {'frame_rate': 2, 'layers.1.cells': 64}
    """
    for name, value in table.items():
        if isinstance(value, Mapping):
            yield from flattened(value, f"{within}{name}.")
        else:
            yield f"{within}{name}".replace("-", "_"), value


def changed(config: Config, table: Mapping[str, Any]) -> Config:
    """`config` with some settings changed. `layers` may be a list of tables, one for each layer.

    A new layer begins as the default first one, or if it is higher, as the default second one.

    >>> [own.cells for own in changed(Config(), {"layers": [{"cells": 8}]}).layers]
    [8]
    """
    changes, layers = dict(flattened(table)), list(config.layers)
    if (listed := changes.pop("layers", None)) is not None:
        tables = isinstance(listed, list) and all(isinstance(own, Mapping) for own in listed)
        require(tables, f"layers is {listed!r:.40}; give a [[layers]] table for each layer")
        layers = [*layers, *[SECOND_LAYER] * len(listed)][: len(listed)]
        changes = dict(flattened(dict(enumerate(listed)), "layers.")) | changes  # type: ignore[arg-type]
    for name in sorted(changes, key=lambda name: len(name.rpartition(".")[0])):
        value: Any = tuple(changes[name]) if isinstance(changes[name], list) else changes[name]
        if not name.startswith("layers."):
            check_name(name, list(vars(config)))
            config = dataclasses.replace(config, **{name: value})
            continue
        number, _, own = name.removeprefix("layers.").partition(".")
        require(
            number.isdecimal(), f"{name} names no layer; write layers.0.{number}, or [[layers]]"
        )
        check_name(own, list(vars(FIRST_LAYER)), f"layers.{number}.")
        layers += [SECOND_LAYER] * min(int(number) + 1 - len(layers), 64)
        require(int(number) < len(layers), f"{name} is far above the top layer; count from 0")
        value = None if own in _OPTIONAL and str(value).lower() == "none" else value
        layers[int(number)] = dataclasses.replace(layers[int(number)], **{own: value})
    return dataclasses.replace(config, layers=tuple(layers))


def recorded(about: Mapping[str, Any]) -> Config:
    """The settings in a config.json."""
    saved = about["config"]
    layers = tuple(LayerConfig(**layer) for layer in saved["layers"])
    return Config(**saved | {"layers": layers, "thumbnail": tuple(saved["thumbnail"])})


def read(path: str) -> Recipe:
    from jfeat.runs.settings import check_types  # which imports JAX

    found = parsed(path)
    with reading(path, "give a run's config.json, or a TOML file of settings"):
        if "config" not in found:
            recipe = Recipe(changed(Config(), found))
        else:
            require(found.get("version", 1) <= VERSION, "a later jfeat wrote it; upgrade jfeat")
            first: Any = [*found.get("launches", ()), {}][0]
            mesh, reuse = (first.get(name) and str(first[name]) for name in ("mesh", "from"))
            sources = tuple(map(str, found["data"]["sources"]))
            recipe = Recipe(recorded(found), sources, mesh, reuse, found["data"]["checksum"])
        check_types(recipe.config)
    return recipe
