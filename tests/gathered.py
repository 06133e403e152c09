"""Collections as people keep them, and what jfeat makes of them."""

import io
import tarfile
import zipfile

import numpy as np
import tifffile
from PIL import Image

from jfeat.data import list_images, store
from jfeat.data.images import Geometry

GEOMETRY = Geometry(96, 128, 16, 1)


def pictures(count, seed=0, shape=(30, 40)):
    """Each spans all 256 grey levels, with a hundredth of its pixels at each end."""
    found = np.random.default_rng(seed).integers(0, 256, (count, *shape), np.uint8)
    found[:, 0, :12], found[:, 1, :12] = 0, 255
    return found


def decoded(sources, geometry=GEOMETRY, **options):
    manifest = list_images(sources)
    return store.decode(manifest, np.arange(len(manifest)), geometry, **options)


def seen(sources, channels=1):
    """The usable images, and the account of everything."""
    manifest = list_images(sources)
    found = decoded(manifest, GEOMETRY._replace(channels=channels))
    images = [found.upright(i).squeeze() for i in np.flatnonzero(found.shapes[:, 0])]
    return images, store.account_for(manifest, found.facts, found.faults)


def _written(write):
    write(data := io.BytesIO())
    return data.getvalue()


def encoded(image, kind="png", **options):
    return _written(lambda file: Image.fromarray(image).save(file, kind, **options))


def npy(array):
    return _written(lambda file: np.save(file, array))


def npz(**arrays):
    return _written(lambda file: np.savez_compressed(file, **arrays))


def tiff(array, **options):
    return _written(lambda file: tifffile.imwrite(file, array, **options))


def zipped(members, method=zipfile.ZIP_DEFLATED):
    def write(file):
        with zipfile.ZipFile(file, "w", method) as archive:
            for name, data in members.items():
                archive.writestr(name, data)

    return _written(write)


def tarred(members, compressor=""):
    """A member is bytes, or (type, target) for a link."""

    def write(file):
        with tarfile.open(fileobj=file, mode=f"w:{compressor}") as archive:
            for name, data in members.items():
                about = tarfile.TarInfo(name)
                if isinstance(data, tuple):
                    (about.type, about.linkname), data = data, b""
                about.size = len(data)
                archive.addfile(about, io.BytesIO(data))

    return _written(write)


def laid_out(folder, members):
    for name, data in members.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def pngs(images, prefix=""):
    return {f"{prefix}{i:02}.png": encoded(image) for i, image in enumerate(images)}
