import io
import os
import sys
import tarfile

import numpy as np
import pytest
from PIL import Image

from jfeat import InputError
from jfeat.data import files, list_images, store
from jfeat.data.images import Geometry

import support
from support import scene, scenes

GEOMETRY = Geometry(96, 128, 32, 1)


def decoded(sources, **options):
    manifest = list_images(sources)
    return store.decode(manifest, np.arange(len(manifest)), GEOMETRY, **options)


def test_litter_is_ignored_and_links_do_not_loop(tmp_path):
    for name in (
        "c.JpEg",
        "a.jpg",
        "b.JPG",
        "._a.jpg",
        "__MACOSX/d.jpg",
        ".ipynb_checkpoints/e.jpg",
        "notes.txt",
    ):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        scene(0, 40, 40).save(tmp_path / name, "jpeg")
    (tmp_path / "again").symlink_to(tmp_path)
    assert [os.path.basename(name) for name in list_images(tmp_path).names] == [
        "a.jpg",
        "b.JPG",
        "c.JpEg",
    ]


def test_damaged_files_are_skipped_and_named(tmp_path):
    for i in range(10):
        scene(i, 64, 64).save(tmp_path / f"{i}.jpg")
    whole = (tmp_path / "9.jpg").read_bytes()
    (tmp_path / "9.jpg").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "empty.jpg").touch()
    found = decoded(tmp_path)
    assert np.count_nonzero(found.shapes[:, 0]) == 9
    reasons = {os.path.basename(name): why for name, why in found.faults}
    assert "truncated" in reasons["9.jpg"]
    assert "empty" in reasons["empty.jpg"]


@pytest.mark.parametrize("suffix", ["tar", "tar.gz", "tar.bz2", "tar.xz"])
def test_a_tar_equals_its_folder(suffix, folder, tmp_path):
    with tarfile.open(tmp_path / f"a.{suffix}", f"w:{suffix[4:]}") as archive:
        for path in sorted(folder.iterdir(), reverse=True):
            archive.add(path, f"./{path.name}")
            archive.add(path, f"__MACOSX/._{path.name}")
    np.testing.assert_array_equal(decoded(tmp_path / f"a.{suffix}").pixels, decoded(folder).pixels)


def test_a_cut_tar_keeps_what_is_whole_and_members_have_a_limit(folder, tmp_path, monkeypatch):
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.add(folder, "images")
    os.truncate(tmp_path / "a.tar", os.path.getsize(tmp_path / "a.tar") // 2 + 100)
    assert 5 < np.count_nonzero(decoded(tmp_path / "a.tar").shapes[:, 0]) < 40
    monkeypatch.setattr(files, "MOST_BYTES", 10)
    assert "the limit is 10" in decoded(tmp_path / "a.tar").faults[0][1]


def test_arrays_and_indexable_objects_in_any_usual_form(tmp_path):
    images = scenes(5)
    images[0] //= 200  # a dark image is not one in 0-1
    np.save(tmp_path / "a.npy", images / 255)
    forms = [
        images.astype(np.float32),
        images[..., None],
        np.repeat(images[:, None], 3, 1),
        images.astype(np.uint16) * 257,
    ]
    forms += [
        tmp_path / "a.npy",
        list(images),
        [(Image.fromarray(a), 7) for a in images],
        [{"image": a} for a in images],
    ]
    for form in forms:
        np.testing.assert_array_equal(decoded(form).pixels[:, :32, :32, 0], images)
    assert len(list_images([images, tmp_path / "a.npy", images[:2]])) == 12


def test_unusable_sources_are_named(tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "a.tar").write_text("not an archive")
    (tmp_path / "a.txt").touch()
    np.save(tmp_path / "pickle.npy", np.array([print], object))
    for source, message in [
        (tmp_path / "missing", "does not exist"),
        (tmp_path / "empty", "holds no images"),
        (tmp_path / "a.tar", "as a tar archive"),
        (tmp_path / "a.txt", "not a known kind"),
        (tmp_path / "pickle.npy", "array of numbers"),
        (scenes(3) / 128 - 1, "scale them to 0-255"),
        ([], "there is no source"),
    ]:
        with pytest.raises(InputError, match=message):
            list_images(source)


def test_the_store_is_reused_until_a_file_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("JFEAT_CACHE", str(tmp_path / "cache"))
    folder, counts = support.write_scenes(tmp_path / "images", 3), []
    first = decoded(folder, keep=True, tick=counts.append)
    np.testing.assert_array_equal(
        decoded(folder, keep=True, tick=counts.append).pixels, first.pixels
    )
    assert sum(counts) == 3
    scene(99, 40, 40).save(folder / "000.png")
    np.testing.assert_array_equal(decoded(folder, keep=True).upright(0)[..., 0], scene(99, 40, 40))
    assert len(list((tmp_path / "cache" / "thumbnails").iterdir())) == 1


def test_worker_processes_decode_like_threads(folder, monkeypatch):
    expected = decoded(folder)
    monkeypatch.setattr(store, "_WORTH_PROCESSES", 1)
    np.testing.assert_array_equal(decoded(folder).pixels, expected.pixels)


def write_video(path, rotation=0):
    av = pytest.importorskip("av")
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", rate=10, width=64, height=48, bit_rate=10**6)
        for i in range(30):
            pixels = np.full((48, 64, 3), 4 * i, np.uint8)
            pixels[:, 48:] = 255  # a bright right edge
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    if rotation:  # the matrix that a phone held upright writes: turn clockwise to show
        data = bytearray(path.read_bytes())
        at = data.index(b"tkhd") + 44
        data[at : at + 36] = np.array(
            [0, 1 << 16, 0, -1 << 16, 0, 0, 0, 0, 1 << 30], ">i4"
        ).tobytes()
        path.write_bytes(data)
    return path


def test_video_is_sampled_at_the_rate_and_turned_upright(tmp_path):
    path = write_video(tmp_path / "a.mp4", rotation=90)
    assert len(list_images(path, frame_rate=5)) == 15
    found = decoded(tmp_path)
    assert found.shapes.tolist() == [[64, 48]] * 3
    np.testing.assert_allclose([found.upright(i)[5, 5, 0] for i in range(3)], [0, 40, 80], atol=4)
    assert found.upright(0)[60].min() > 240


def test_a_header_that_overstates_its_frames(tmp_path):
    path = write_video(tmp_path / "a.avi")
    data = bytearray(path.read_bytes())
    for at in (data.index(b"avih") + 24, data.index(b"strh") + 40):
        data[at : at + 4] = (300).to_bytes(4, "little")
    path.write_bytes(data)
    found = decoded(path)
    assert (len(found.shapes), found.faults) == (3, [])


def test_a_prepared_tfds_data_set(tmp_path, monkeypatch):
    tfds = pytest.importorskip("tensorflow_datasets")
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    tfds.core.add_data_dir(tmp_path)
    images = scenes(4)

    class Shapes(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = tfds.features.FeaturesDict(
                {"picture": tfds.features.Image(), "label": np.int64}
            )
            return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

        def _split_generators(self, _):
            return {
                "train": self._generate_examples(images[:3]),
                "test": self._generate_examples(images[3:]),
            }

        def _generate_examples(self, images):
            for i, image in enumerate(images):
                data = io.BytesIO()
                Image.fromarray(image).save(data, "png")
                yield i, {"picture": data.getvalue(), "label": i}

    builder = Shapes(data_dir=tmp_path, file_format="array_record")
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    np.testing.assert_array_equal(decoded("tfds:shapes").pixels[:, :32, :32, 0], images[:3])
    np.testing.assert_array_equal(
        decoded(f"tfds:{builder.data_dir}@test").pixels[:, :32, :32, 0], images[3:]
    )
    assert "tensorflow" not in sys.modules
    with pytest.raises(InputError, match="no split 'dev'"):
        list_images("tfds:shapes@dev")
    with pytest.raises(InputError, match="tfds build lfw --file_format=array_record"):
        list_images("tfds:lfw")
