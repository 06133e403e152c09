import json
import shlex
import struct
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow_datasets as tfds

from jfeat import InputError
from jfeat.data import list_images

from gathered import encoded, pictures, seen

IMAGES, MASKS = pictures(4), pictures(4, seed=1)


@pytest.fixture
def shapes(tmp_path, monkeypatch):
    """Defines a data set with these image features, which is to be prepared in `tmp_path`."""
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path))

    def define(name, **features):
        def info(self):
            kinds = {key: tfds.features.Image() for key in features}
            kinds["label"] = tfds.features.ClassLabel(names=list("abcd"))
            kinds = tfds.features.FeaturesDict(kinds)
            return tfds.core.DatasetInfo(builder=self, features=kinds, disable_shuffling=True)

        def examples(self, numbers):
            for i in numbers:
                yield i, {key: encoded(a[i]) for key, a in features.items()} | {"label": i}

        def splits(self, _):
            return {"train": examples(self, range(3)), "test": examples(self, [3])}

        methods = {"_info": info, "_split_generators": splits, "_generate_examples": examples}
        methods |= {"VERSION": tfds.core.Version("1.0.0"), "__module__": tfds.__name__}
        return type(name, (tfds.core.GeneratorBasedBuilder,), methods)

    return define


def prepared(kind):
    builder = kind(file_format="array_record")
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    return builder


def test_the_command_for_an_unprepared_data_set_works(shapes):
    shapes("Unprepared", picture=IMAGES)
    with pytest.raises(InputError, match="not prepared") as refusal:
        list_images("tfds:unprepared")
    exec(shlex.split(str(refusal.value).partition("python -c ")[2])[0], {})
    np.testing.assert_array_equal(seen("tfds:unprepared")[0], IMAGES[:3])
    np.testing.assert_array_equal(seen("tfds:unprepared@test")[0], IMAGES[3:])
    assert "tensorflow" not in sys.modules
    with pytest.raises(InputError, match="no split 'dev'"):
        list_images("tfds:unprepared@dev")


def test_which_image_is_used(shapes):
    folder = prepared(shapes("Masked", a_mask=MASKS, image=IMAGES)).data_dir
    np.testing.assert_array_equal(seen(f"tfds:{folder}")[0], IMAGES[:3])
    prepared(shapes("Stereo", right=MASKS, left=IMAGES))
    with pytest.raises(InputError, match="has the images left, right; add #"):
        list_images("tfds:stereo")
    np.testing.assert_array_equal(seen("tfds:stereo@test#right")[0], MASKS[3:])


def test_tfrecords_are_read_as_they_are(shapes):
    builder = prepared(shapes("Older", image=IMAGES))
    folder, raw = Path(builder.data_dir), tfds.decode.DeserializeMethod.RAW_BYTES
    for split in ("train", "test"):
        records = list(builder.as_data_source(split=split, deserialize_method=raw))
        (shard,) = folder.glob(f"*-{split}.array_record-*")
        shard.with_name(shard.name.replace("array_record", "tfrecord")).write_bytes(
            b"".join(struct.pack("<Q4x", len(record)) + record + bytes(4) for record in records)
        )
        shard.unlink()
    about = json.loads((folder / "dataset_info.json").read_text()) | {"fileFormat": "tfrecord"}
    (folder / "dataset_info.json").write_text(json.dumps(about))
    np.testing.assert_array_equal(seen(f"tfds:{folder}@train[1:]+test")[0], IMAGES[1:])


def test_labels_are_the_classes(shapes):
    prepared(shapes("Labelled", image=IMAGES))
    assert list_images("tfds:labelled").classes() == ["a", "b", "c"]
    assert list_images("tfds:labelled@test").classes() == ["d"]
