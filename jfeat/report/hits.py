"""`jfeat detect`: a probe's cell over some images, into a file of boxes and annotated pictures."""

import re
from pathlib import PurePath
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from jfeat import outputs, storage
from jfeat.data.account import counted
from jfeat.data.sources import Manifest, list_images
from jfeat.errors import require
from jfeat.inference import detection
from jfeat.inference.detection import Hits
from jfeat.parallel import hosts
from jfeat.report import pictures, probe
from jfeat.runs import model_file

LONGEST = 1600  # pixels along an annotated picture
SURE = 0.15  # the score from which a hit is drawn boldly


def annotated(pixels: np.ndarray, hits: Hits) -> Image.Image:
    image = Image.fromarray(pixels)
    image.thumbnail((LONGEST, LONGEST))
    draw, scale = ImageDraw.Draw(image), image.width / pixels.shape[1]
    for hit in reversed(hits):
        x, y, width, height = (scale * value for value in hit["box"])
        colour, line = ("lime", 3) if hit["score"] >= SURE else ("orange", 1)
        draw.rectangle((x, y, x + width, y + height), outline=colour, width=line)
        draw.text(
            (x + 4, y + 3), f"{hit['score']:.2f}", colour, stroke_width=1, stroke_fill="black"
        )
    return image


def _draw(manifest: Manifest, found: dict[str, Hits], folder: storage.PathLike) -> None:
    """A picture of each image that has a hit, named by its number and its own name."""
    numbers = np.flatnonzero([bool(found.get(name)) for name in manifest.names])
    for number, pixels in detection.decoded(manifest, numbers, 3):
        if not isinstance(pixels, str):
            name = manifest.names[number]
            stem = re.sub(r"[^\w-]+", "_", PurePath(name).stem, flags=re.ASCII)[-80:]
            picture = pictures.png(annotated(pixels, found[name]))
            outputs.write(storage.locate(folder) / f"{number:06}-{stem}.png", picture)


def detect_to_file(
    run: str,
    sources: Any,
    name: str | None,
    out: storage.PathLike,
    *,
    layer: str | None = None,
    folder: storage.PathLike | None = None,
    **options: Any,
) -> str:
    """Write what `detection.detect` finds with the cell of a run's probe. Returns a summary."""
    require(str(out).endswith(".json"), f"{out} must be a file whose name ends in .json")
    network = model_file.load(run)
    detector = probe.detector(hosts.on_first(lambda: probe.named(run, network, name)), layer)
    manifest = list_images(sources)
    if folder:
        hosts.on_first(lambda: storage.check_writable(folder))
    with hosts.entered_on_first(outputs.claimed([out], manifest.specs)):
        found = detection.detect(network, detector, manifest, **options)
        hosts.on_first(lambda: storage.write(out, outputs.signed_json(found)))
    if folder:
        hosts.on_first(lambda: _draw(manifest, found, folder))
    scores = np.array([hit["score"] for hits in found.values() for hit in hits])
    return (
        f"{counted(len(scores), 'hit')} of {detector.layer} cell {detector.cell}, of which "
        f"{np.sum(scores >= SURE):,} score {SURE} or more. Wrote {out}"
        + (f" and pictures in {folder}" if folder else "")
    )
