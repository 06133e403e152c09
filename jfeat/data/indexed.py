"""Images in arrays, in any object with a length and items, and in TFDS data sets."""

import os
import shlex
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from jfeat.data.images import to_bytes, white_level
from jfeat.data.npy import NpyFile
from jfeat.data.source import Source, attempt, in_jobs, stamp_of
from jfeat.errors import InputError, require


def _image_of(item: Any, key: str) -> Any:
    """The image in a data set's item. A label beside it goes no further."""
    if isinstance(item, Mapping):
        require(key in item, f"an item has the keys {list(item)}; put its image under {key!r}")
        item = item[key]
    elif isinstance(item, tuple):
        item = item[0]
    if isinstance(item, str | os.PathLike):
        return os.fspath(item)
    return item if isinstance(item, bytes | Image.Image) else np.asarray(item)


def indexable(items: Any, name: str, stamp: str | None = None, key: str = "image") -> Source:
    """`items[0]` to `items[len(items) - 1]`.

    The range of array pixels is judged once, over many items: a dark image alone could pass
    for one in 0-1.
    """
    count = len(items)
    if hasattr(items, "shape"):
        shape = tuple(items.shape)
        require(
            len(shape) in (3, 4),
            f"{name} has shape {shape}; give images as [n, h, w] or [n, h, w, c]",
        )
        require(
            len(shape) == 4 or shape[2] > 4,
            f"{name} has shape {shape}, like one image; add a first axis",
        )
    spread = np.linspace(0, count - 1, min(count, 64)).astype(int).tolist()
    sample = (raw for _, raw in attempt(lambda i: _image_of(items[i], key), spread))
    ends = [
        np.array([raw.min(), raw.max()])
        for raw in sample
        if isinstance(raw, np.ndarray)
        and raw.size
        and raw.dtype.kind in "biuf"
        and np.isfinite(raw).all()
    ]
    try:
        white = white_level(np.concatenate(ends)) if ends else 255
    except InputError as error:
        raise InputError(f"in {name}, {error}") from None

    def read(number: int) -> Any:
        raw = _image_of(items[number], key)
        return to_bytes(raw, white) if isinstance(raw, np.ndarray) else raw

    return Source(
        [f"{name}[{i}]" for i in range(count)], stamp, lambda n: in_jobs(attempt(read, n))
    )


def npy(path: str) -> Source:
    return indexable(NpyFile(path).open(), path, stamp_of(path))


def tfds(spec: str) -> Source:
    """A prepared data set, "tfds:NAME_OR_PATH[@SPLIT]". The network is never used."""
    import tensorflow_datasets
    from tensorflow_datasets.core import read_only_builder

    name, _, split = spec.removeprefix("tfds:").partition("@")
    try:
        if "://" in name or os.path.exists(os.path.join(name, "dataset_info.json")):
            builder = read_only_builder.builder_from_directory(name)
        else:
            builder = read_only_builder.builder_from_files(name)
    except (tensorflow_datasets.core.DatasetNotFoundError, ValueError, OSError):
        command = f"tfds build {shlex.quote(name)} --file_format=array_record"
        raise InputError(
            f"{spec} is not prepared; download and prepare it with: {command}"
        ) from None
    info, split = builder.info, split or "train"
    keys = [
        k for k, v in info.features.items() if isinstance(v, tensorflow_datasets.features.Image)
    ]
    require(keys, f"{spec} has no image among its features {list(info.features)}")
    key = "image" if "image" in keys else keys[0]
    try:
        decoders = {key: tensorflow_datasets.decode.SkipDecoding()}
        items = builder.as_data_source(split=split, decoders=decoders)
    except NotImplementedError:
        command = f"tfds build {shlex.quote(info.name)} --file_format=array_record --overwrite"
        raise InputError(
            f"{spec} is in a format that needs TensorFlow; prepare it with: {command}"
        ) from None
    except (KeyError, ValueError):
        raise InputError(
            f"{spec} has no split {split!r}; add @ and one of {list(info.splits)}"
        ) from None
    return indexable(items, spec, stamp_of(f"{builder.data_dir}/dataset_info.json"), key)
