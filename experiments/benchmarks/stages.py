"""Time the stages around K-means, each beside its yardstick. docs/benchmarks.md has the results.

python experiments/benchmarks/stages.py decoding [--images 48000] [--rounds 10] [--zipped]
python experiments/benchmarks/stages.py listing  [--files 140000 1400000]
python experiments/benchmarks/stages.py grouping [--k 150000] [--d 512] [--seeds N] [--filters RUN]
"""

import contextlib
import dataclasses
import io
import multiprocessing
import os
import tempfile
import time
import zipfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image


def _seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def _bare(files: list[Path], archive: Path | None) -> None:
    with zipfile.ZipFile(archive) if archive else contextlib.nullcontext() as opened:
        for file in files:
            image = Image.open(io.BytesIO(opened.read(file.name)) if opened else file)
            image.draft("L", (128, 96))
            np.asarray(image.convert("L").resize((128, 96), Image.Resampling.BILINEAR))


def _uncache(files: list[Path]) -> None:
    for file in files:
        with open(file, "rb", buffering=0) as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def decoding(
    images: int = 48_000,
    width: int = 640,
    height: int = 480,
    rounds: int = 10,
    zipped: bool = False,
) -> None:
    """Listing and decoding JPEGs into the store, against a bare Pillow loop on every core.

    Both read from the disk, as a first run does. With TMPDIR=/dev/shm, both read from memory.
    """
    import skimage.data

    from jfeat.data import list_images, store
    from jfeat.data.images import Geometry

    jpeg, cores = io.BytesIO(), len(os.sched_getaffinity(0))
    Image.fromarray(skimage.data.astronaut()).resize((width, height)).save(jpeg, "JPEG", quality=88)
    with tempfile.TemporaryDirectory() as folder, multiprocessing.Pool(cores) as pool:
        files = [Path(folder) / f"{number}.jpg" for number in range(images)]
        archive = Path(folder) / "all.zip" if zipped else None
        if archive:
            with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as opened:
                for file in files:
                    opened.writestr(file.name, jpeg.getvalue())
        for file in () if archive else files:
            file.write_bytes(jpeg.getvalue())
        os.sync()

        def loop() -> float:
            _uncache([archive] if archive else files)
            shares = [(files[i::cores], archive) for i in range(cores)]
            return _seconds(lambda: pool.starmap(_bare, shares))

        def stored() -> float:
            """As `jfeat train` does it, from an empty cache and with no worker running."""
            numbers, geometry = (
                np.random.default_rng(0).permutation(images),
                Geometry(96, 128, 32, 1),
            )
            _uncache([archive] if archive else files)
            with tempfile.TemporaryDirectory() as os.environ["JFEAT_CACHE"]:
                return _seconds(
                    lambda: store.decode(list_images(folder), numbers, geometry, keep=True)
                )

        totals = np.zeros(2)
        for _ in range(rounds):
            bare, ours = loop(), stored()  # idle workers end during the loop
            print(f"{images / ours:,.0f} a second: {bare / ours:.0%} of {images / bare:,.0f}")
            totals += bare, ours
    print(f"in all, {rounds * images / totals[1]:,.0f} a second: {totals[0] / totals[1]:.0%}")


def listing(files: tuple[int, ...] = (140_000, 1_400_000)) -> None:
    """Listing and indexing tiny JPEGs, a thousand to a folder."""
    from jfeat.data import list_images

    Image.new("L", (8, 8)).save(jpeg := io.BytesIO(), "JPEG")
    for count in files:
        with tempfile.TemporaryDirectory() as folder:
            for number in range(count):
                if number % 1000 == 0:
                    (inner := Path(folder) / str(number)).mkdir()
                (inner / f"{number}.jpg").write_bytes(jpeg.getvalue())
            print(f"{count:,} files: {_seconds(lambda: list_images(folder)):.2f} s")


def grouping(
    k: int = 150_000, d: int = 512, seeds: int | None = None, filters: str | None = None
) -> None:
    """Deriving τ, growing and selecting groups, against one k x k product at the float32 rate.

    Args:
        seeds: By default, every cell, and every distinct group is then kept.
        filters: A finished run, whose top layer's filters to use. By default they lie on smooth
            arcs of 50, like shifted copies of one pattern.
    """
    import jax

    import jfeat
    from jfeat.config import SECOND_LAYER
    from jfeat.training.complex_cells import fit_groups

    from race.rows import matrix_rates

    if filters:
        points = np.asarray(jfeat.load(filters).layers[-1].filters)
    else:
        rng = np.random.default_rng(0)
        ends = rng.standard_normal((2, k // 50 + 1, d), np.float32)[:, np.arange(k) // 50]
        angles = rng.uniform(0, np.pi, (k, 1)).astype(np.float32)
        points = np.cos(angles) * ends[0] + np.sin(angles) * ends[1]
        points += rng.standard_normal((k, d), np.float32) / 4
    (k, d), config = points.shape, dataclasses.replace(SECOND_LAYER, seeds=seeds)
    config = config if seeds else dataclasses.replace(config, groups="all")
    began = time.perf_counter()
    _, figures = fit_groups(jax.random.key(0), jfeat.make_mesh(), points, config, "complex")
    seconds = time.perf_counter() - began
    product = 2 * k * k * d / matrix_rates()["float32"]
    print(f"{k:,} x {d}: {seconds:.1f} s, against {product:.1f} s for the product; {figures}")


if __name__ == "__main__":
    import tyro

    tyro.extras.subcommand_cli_from_dict({f.__name__: f for f in (decoding, listing, grouping)})
