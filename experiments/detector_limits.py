"""Where a detector fails: objects that it is sure of, tilted and shrunk. See docs/results.md.

    python experiments/detector_limits.py RUN SOURCE --out DIR [--name PROBE] [--images 400]

It needs no boxes. DIR/found.png and DIR/missed.png show some pictures with a sure hit and without.
"""

import numpy as np
import tyro
from PIL import Image
from tyro.conf import Positional

import jfeat
from jfeat.data import list_images
from jfeat.inference import detection
from jfeat.program import program
from jfeat.report import pictures, probe
from jfeat.report.hits import SURE, annotated

SIDE = 192  # of the pictures that an object is put in the middle of


def main(
    run: Positional[str],
    source: Positional[str],
    out: str,
    name: str | None = None,
    images: int = 400,
) -> None:
    network, manifest = jfeat.load(run), list_images(source)
    detector = probe.detector(probe.named(run, network, name))
    numbers = np.sort(np.random.default_rng(0).permutation(len(manifest))[:images])
    photos = [a for _, a in detection.decoded(manifest, numbers, 3) if not isinstance(a, str)]

    def best_hits(some: list[Image.Image], smallest: int | None = None) -> list[detection.Hits]:
        found = detection.detect(network, detector, some, smallest=smallest, min_score=SURE)
        return [hits[:1] for hits in found.values()]

    hits = best_hits([Image.fromarray(a) for a in photos], network.crop // 2)
    for title, wanted in (("found", True), ("missed", False)):
        own = [annotated(a, h) for a, h in zip(photos, hits, strict=True) if bool(h) == wanted]
        if tiles := [np.asarray(picture.resize((112, 112))) for picture in own[:60]]:
            pictures.save(pictures.grid(np.stack(tiles), 12), f"{out}/{title}.png")
    boxed = [(a, h[0]["box"]) for a, h in zip(photos, hits, strict=True) if h]
    sure = [(Image.fromarray(a), box) for a, box in boxed if box[2] >= network.crop]
    print(
        f"{sum(map(bool, hits))} of {len(photos)} pictures have a sure hit; {len(sure)} are large."
    )

    def kept(side: int, degrees: int = 0, smallest: int | None = None) -> str:
        changed = []
        for photo, (x, y, width, _) in sure:
            zoom = side / width
            scaled = photo.resize([round(zoom * length) for length in photo.size])
            left, top = (round(zoom * (at + width / 2) - SIDE / 2) for at in (x, y))
            centred = scaled.crop((left, top, left + SIDE, top + SIDE))
            changed.append(centred.rotate(degrees, Image.Resampling.BICUBIC))
        boxes = np.reshape([h[0]["box"] for h in best_hits(changed, smallest) if h], (-1, 4))
        near = np.abs(boxes[:, :2] + boxes[:, 2:] / 2 - SIDE / 2).max(axis=1) < side / 2
        return f"{near.sum() / max(len(sure), 1):.0%}"

    print("Tilted:", *(f"{degrees}° {kept(48, degrees)}" for degrees in (0, 15, 30, 45)))
    for smallest in (network.crop, network.crop // 2):
        print(f"--smallest {smallest}:", *(f"{s} px {kept(s, 0, smallest)}" for s in (32, 24, 16)))


if __name__ == "__main__":
    with program():
        tyro.cli(main, description=__doc__)
