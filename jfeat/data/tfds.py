"""Prepared TFDS data sets, without TensorFlow or the network."""

import functools
import io
import json
import os
import re
import shlex
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from PIL import Image
from tensorflow_datasets.core import read_only_builder

from jfeat import storage
from jfeat.data import indexed
from jfeat.data.folders import stamp_of
from jfeat.data.source import Source
from jfeat.errors import InputError, require


class _TFRecords:
    """A split's records. Each has 12 bytes before it, which give its length, and 4 after."""

    def __init__(self, shards: Sequence[Any]) -> None:
        self._places: list[tuple[str, int, int]] = []
        for shard in shards:
            with storage.open_file(shard.filename) as file:
                for number in range(shard.skip + shard.take):
                    require(
                        len(lead := file.read(12)) == 12, f"{shard.filename} is cut; copy it again"
                    )
                    (size,) = struct.unpack("<Q4x", lead)
                    self._places += [(shard.filename, file.tell(), size)] * (number >= shard.skip)
                    file.seek(size + 4, os.SEEK_CUR)

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, number: int) -> bytes:
        path, start, size = self._places[number]
        with storage.open_file(path) as file:
            file.seek(start)
            return file.read(size)


def _feature(record: bytes, key: str) -> Any:
    from tensorflow_datasets.proto import tf_example_pb2

    return tf_example_pb2.Example.FromString(record).features.feature[key]


def _classes(records: Any, features: Any) -> list[str | None]:
    """From the feature "label", or else the first class label."""
    keys = sorted(k for k, v in features.items() if isinstance(v, tfds.features.ClassLabel))
    if not keys:
        return [None] * len(records)
    key = "label" if "label" in keys else keys[0]
    numbers = (_feature(records[i], key).int64_list.value[0] for i in range(len(records)))
    return [features[key].int2str(number) if number >= 0 else None for number in numbers]


class _Images:
    """One feature of each record. No other is decoded."""

    def __init__(self, records: Any, key: str, is_float: bool) -> None:
        self._records, self._key, self._is_float = records, key, is_float

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, number: int) -> Any:
        (data,) = _feature(self._records[number], self._key).bytes_list.value
        if not self._is_float:
            return data
        with Image.open(io.BytesIO(data), formats=["PNG"]) as image:  # a float's bytes, as RGBA
            return np.asarray(image).view(np.float32)


def _builder(name: str) -> Any:
    try:
        if "://" in name or os.path.exists(os.path.join(name, "dataset_info.json")):
            return read_only_builder.builder_from_directory(name)
        return read_only_builder.builder_from_files(name)
    except (tfds.core.DatasetNotFoundError, ValueError, OSError):
        script = f"import tensorflow_datasets as tfds; tfds.data_source({json.dumps(name)})"
        raise InputError(
            f"tfds:{name} is not prepared; most data sets need TensorFlow for that, and none to be "
            f"read: pip install tensorflow && python -c {shlex.quote(script)}"
        ) from None


def data_set(spec: str) -> Source:
    """From "tfds:NAME_OR_PATH[@SPLIT][#FEATURE]"."""
    parsed = re.fullmatch(r"tfds:(.*?)(?:@([^/]*?))?(?:#(\w+))?", spec, re.DOTALL)
    assert parsed
    builder, split, key = _builder(parsed[1]), parsed[2] or "train", parsed[3]
    info = builder.info
    keys = sorted(k for k, v in info.features.items() if isinstance(v, tfds.features.Image))
    require(keys, f"{spec} has no image among its features {sorted(info.features)}")
    key = key or ("image" if "image" in keys or keys[1:] else keys[0])
    require(key in keys, f"{spec} has the images {', '.join(keys)}; add # and the one to use")
    try:
        shards = info.splits[split].file_instructions
    except (KeyError, ValueError):
        raise InputError(
            f"{spec} has no split {split!r}; add @ and one of {list(info.splits)}"
        ) from None
    formats = tfds.core.FileFormat
    if info.file_format in (None, formats.TFRECORD):
        records = _TFRecords(shards)
    else:
        require(
            info.file_format in formats.with_random_access(),
            f"{spec} is stored as {info.file_format.value}; prepare it again in another data_dir",
        )
        raw = tfds.decode.DeserializeMethod.RAW_BYTES
        records = builder.as_data_source(split=split, deserialize_method=raw)
    images = _Images(records, key, info.features[key].np_dtype == np.float32)
    stamp = f"{builder.data_dir}:{key}:{[stamp_of(shard.filename) for shard in shards]}"
    classes = functools.partial(_classes, records, info.features)
    return indexed.indexable(images, spec, stamp)._replace(classes=classes)
