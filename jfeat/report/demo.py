"""The whole stack in a minute, on pictures that ship with scikit-image."""

import numpy as np
import skimage.data
from PIL import Image

from jfeat import storage
from jfeat.config import Config
from jfeat.report import page, probe, probe_set
from jfeat.training.trainer import train

NOTE = (
    "This is a demonstration, "
    "not a result: 50 faces were pasted many times into a dozen photos, so they are far "
    "easier to find than in real data. The probe uses 50 other faces. "
    "The faces are from Labeled Faces in the Wild."
)
PHOTOS = (
    "brick cat clock coffee coins grass gravel "
    "hubble_deep_field immunohistochemistry moon page rocket"
).split()
CONFIG = (
    Config()
    .with_layer(0, cells=1600, crops=16_384, groups=48, tau_quantile=0.8)
    .with_layer(1, cells=256, crops=65_536, components=128, groups=32)
)


def _scene(
    rng: np.random.Generator, photos: list[Image.Image], size: tuple[int, int]
) -> Image.Image:
    photo = photos[rng.integers(len(photos))]
    scale = rng.uniform(1, min(photo.width / size[0], photo.height / size[1]))
    width, height = scale * size[0], scale * size[1]
    left, top = rng.uniform(0, photo.width - width), rng.uniform(0, photo.height - height)
    return photo.resize(size, Image.Resampling.BILINEAR, (left, top, left + width, top + height))


def _pasted(scene: Image.Image, face: Image.Image, side: int, at: tuple[int, int]) -> np.ndarray:
    scene.paste(face.resize((side, side), Image.Resampling.BICUBIC), at)
    return np.asarray(scene)


def pictures() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Unlabelled scenes, half of them with a face; held-out faces; and scenes without one."""
    rng = np.random.default_rng(0)
    photos = [Image.fromarray(getattr(skimage.data, name)()).convert("L") for name in PHOTOS]
    faces = [
        Image.fromarray(np.rint(255 * face).astype(np.uint8))
        for face in skimage.data.lfw_subset()[:100]
    ]
    scenes = []
    for index in range(4000):
        scene, side = _scene(rng, photos, (80, 60)), int(rng.integers(36, 56))
        at = int(rng.integers(80 - side)), int(rng.integers(60 - side))
        scenes.append(
            _pasted(scene, faces[rng.integers(50)], side, at) if index % 2 else np.asarray(scene)
        )
    positives = [_pasted(_scene(rng, photos, (64, 64)), face, 40, (12, 12)) for face in faces[50:]]
    return (
        np.stack(scenes),
        np.stack(positives),
        np.stack([_scene(rng, photos, (80, 60)) for _ in range(54)]),
    )


def run_demo(out: storage.PathLike) -> str:
    """Train, probe and report. Returns what to tell the user."""
    scenes, positives, negatives = pictures()
    network = train(scenes, CONFIG, out=out)
    result = probe.probe(network, probe_set.build(positives, negatives, network), progress=True)
    probe.save(out, "faces", result)
    report = page.write_report(out, scenes, crops=32_768, note=NOTE, progress=True)
    return f"{probe.summary(result)}\n{NOTE}\nOpen {report}"
