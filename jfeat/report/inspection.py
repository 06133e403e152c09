"""`jfeat inspect`: what a run would see of some sources."""

import collections
import os
from typing import Any

import numpy as np
from PIL import Image

from jfeat import outputs, storage
from jfeat.config import Config
from jfeat.data import store
from jfeat.data.crops import Crops
from jfeat.errors import InputError
from jfeat.monitor import Monitor
from jfeat.report import pictures
from jfeat.runs.settings import check_images

COLUMNS, ROWS = 24, 16  # of crops on the sheet
PLACES = 12  # the fullest folders and containers are listed


def _places(names: list[str]) -> list[str]:
    """Where most images come from, so that masks or previews among them stand out."""
    held = collections.Counter(map(os.path.dirname, (name.replace("[", "/[") for name in names)))
    lines = [f"  {count:>9,}  {place}" for place, count in held.most_common(PLACES)]
    return lines + [f"  and {len(held) - PLACES:,} more places"] * (len(held) > PLACES)


def _sizes(sides: np.ndarray) -> str:
    ordered = sides[np.argsort(sides.prod(axis=1, dtype=np.int64))]
    least, middle, most = (f"{b:,} x {a:,}" for a, b in ordered[[0, len(ordered) // 2, -1]])
    return f"Sizes, longer side first: {least} to {most}; the median is {middle}"


def sheet_of(crops: Crops, rows: int) -> Image.Image:
    """The crops that a run begins with."""
    return pictures.grid(crops.first(COLUMNS * rows), COLUMNS, max(64 // crops.size, 1))


def inspect(
    sources: Any,
    sheet: storage.PathLike,
    config: Config = Config(),
    *,
    everything: bool = False,
    progress: bool = False,
) -> tuple[str, InputError | None]:
    """Write a sheet of the crops that a run would begin with. Returns what else to tell the user,
    and why a run would refuse these sources, if it would."""
    check_images(config)
    outputs.check(sheet)
    crops = Crops(sources, config, monitor=Monitor(progress), check=False)
    account, usable = crops.account, np.flatnonzero(crops.facts["shape"][:, 0])
    lines = [str(account), *_places([crops.manifest.names[i] for i in usable])]
    lines += [_sizes(crops.facts["sides"][usable])] if len(usable) else []
    lines += account.details(None) if everything else account.details()
    if len(usable):
        pictures.save(sheet_of(crops, ROWS), sheet)
        lines.append(f"Wrote {sheet}")
    try:
        store.require_usable(crops.manifest, crops.facts, account)
    except InputError as refusal:
        return "\n".join(lines), refusal
    return "\n".join(lines), None
