import os
import sys

import numpy as np
import pytest

import jfeat
from jfeat import cache, storage
from jfeat.data import store

import support
from gathered import decoded, laid_out, pictures, pngs, tarred, tiff, zipped
from support import finish, scene, start


@pytest.fixture
def stores(tmp_path, monkeypatch):
    monkeypatch.setenv("JFEAT_CACHE", str(tmp_path / "cache"))
    return lambda: sorted((tmp_path / "cache" / "thumbnails").iterdir())


def kept(folder):
    """The store, and how many images were decoded for it."""
    counts = []
    return decoded(folder, keep=True, tick=counts.append), sum(counts)


def test_the_store_is_reused_until_a_file_changes(tmp_path, stores):
    folder = support.write_scenes(tmp_path / "images", 3)
    (first, made), (second, made_again) = kept(folder), kept(folder)
    np.testing.assert_array_equal(second.pixels, first.pixels)
    assert (made, made_again) == (3, 0)
    scene(99, 40, 40).save(folder / "000.png")
    np.testing.assert_array_equal(kept(folder)[0].upright(0)[..., 0], scene(99, 40, 40))
    assert len(stores()) == 1


@pytest.mark.parametrize(
    ("name", "damage", "again"),
    [
        ("pixels", lambda data: b"??" + data[2:], 1),
        ("pixels", lambda data: data[:-1], 3),
        ("facts.npz", lambda data: data[:330] + b"??" + data[332:], 3),
        ("facts.npz", lambda data: b"", 3),
    ],
)
def test_what_is_damaged_is_made_again(name, damage, again, tmp_path, stores):
    folder = laid_out(tmp_path / "images", pngs(pictures(3)))
    expected = np.array(kept(folder)[0].pixels)
    (path := stores()[0] / name).write_bytes(damage(path.read_bytes()))
    found, made = kept(folder)
    np.testing.assert_array_equal(found.pixels, expected)
    assert (made, kept(folder)[1]) == (again, 0)


def test_a_read_that_fails_once_is_tried_again(tmp_path, stores, monkeypatch):
    folder, open_file = laid_out(tmp_path / "images", pngs(pictures(3))), storage.open_file
    with monkeypatch.context() as patch:
        patch.setattr(storage, "open_file", lambda p: open_file(p.replace("01.png", "away")))
        assert list(kept(folder)[0].faults) == [str(folder / "01.png")]
    found, made = kept(folder)
    assert (made, found.faults) == (1, {})
    np.testing.assert_array_equal(found.upright(1)[..., 0], pictures(3)[1])


def test_the_cache_keeps_the_latest_within_its_cap(tmp_path, stores, monkeypatch):
    monkeypatch.setenv("JFEAT_CACHE_GB", "0.0001")  # two of these stores
    a, b, c = (laid_out(tmp_path / name, pngs(pictures(3))) for name in "abc")
    assert [kept(folder)[1] for folder in (a, b, a, c, a, b)] == [3, 3, 0, 3, 0, 3]
    monkeypatch.setenv("JFEAT_CACHE_GB", "0")
    assert [kept(a)[1], kept(a)[1], len(stores())] == [0, 0, 1]


def test_a_killed_process_leaves_nothing_for_long(stores):
    script = (
        "import os, jfeat.cache\nwith jfeat.cache.scratch() as s: (s / 'a').touch(); os._exit(0)"
    )
    finish(start(sys.executable, "-c", script))
    assert len(stores()) == 2
    with cache.scratch() as mine, cache.scratch():
        assert mine.exists()
    assert not stores()


def test_worker_processes_decode_like_threads(tmp_path, monkeypatch):
    inner = pngs(pictures(150)) | {"a.tif": tiff(pictures(5)), "b.tar": tarred(pngs(pictures(2)))}
    folder = laid_out(
        tmp_path, pngs(pictures(3)) | {"a.zip": zipped(inner), "b.tgz": tarred(inner, "gz")}
    )
    expected = decoded(folder)
    monkeypatch.setattr(store, "_WORTH_PROCESSES", 1)
    found = decoded(folder)
    np.testing.assert_array_equal(found.pixels, expected.pixels)
    assert found.shapes.all()


def test_images_that_nearly_all_are_flat_stop_a_run(tmp_path, caplog):
    images = pictures(20) // 100  # like masks of three classes
    images[0] = pictures(1)[0]
    laid_out(tmp_path, pngs(images))
    with pytest.raises(jfeat.InputError, match=r"19 of 20 images are flat.*01\.png.*label masks"):
        jfeat.Crops(tmp_path)
    for name in os.listdir(tmp_path):
        if name > "02.png":
            os.remove(tmp_path / name)
    jfeat.Crops(tmp_path)
    assert "2 flat images" in caplog.text
