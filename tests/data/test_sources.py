import os

import numpy as np
import pytest

from jfeat import InputError
from jfeat.data import list_images

from gathered import laid_out, npy, pictures, pngs, seen, tarred

IMAGES = pictures(4)


def test_images_come_before_containers_and_paths_are_sorted(tmp_path):
    members = {"b/a.tar": tarred(pngs(IMAGES[2:3])), "c.npy": npy(IMAGES[3:])}
    laid_out(tmp_path, members | pngs(IMAGES[:1], "a") | pngs(IMAGES[1:2], "b/z"))
    np.testing.assert_array_equal(seen(list(tmp_path.iterdir()))[0], IMAGES)


def test_a_shells_star_is_like_its_folder(tmp_path):
    laid_out(tmp_path, pngs(IMAGES) | {"a.cr2": b"?", "notes.txt": b"?"})
    os.mkfifo(tmp_path / "a.tar")
    line = "4 images; 2 files not used (1 .cr2, 1 .tar); 1 side file"
    assert [str(seen(source)[1]) for source in (tmp_path, tmp_path.iterdir())] == [line] * 2


def test_unusable_sources_are_named(tmp_path):
    (tmp_path / "empty").mkdir()
    os.mkfifo(tmp_path / "pipe.tar")
    files = {"a.tar": b"not an archive", "a.txt": b"", "rows.npy": npy(np.ones((9000, 784), bool))}
    laid_out(tmp_path, files | pngs(IMAGES) | {"pickle.npy": npy(np.array([print], object))})
    for source, message in [
        (tmp_path / "missing", "does not exist"),
        (tmp_path / "empty", "holds no images"),
        (tmp_path / "a.tar", "a.tar holds no images.*breaks off"),
        ([tmp_path / "00.png", tmp_path / "a.tar"], "a.tar holds no images"),
        (tmp_path / "a.txt", "holds no images"),
        (tmp_path / "pipe.tar", "it is a pipe"),
        (tmp_path / "pickle.npy", "array of numbers"),
        (tmp_path / "rows.npy", r"give images as \[n, h, w\]"),
        ((IMAGES[:2], np.arange(2)), r"shape is \(2,\)"),
        ({"train": IMAGES}, "no length and numbered items"),
        ("https://127.0.0.1/a.tar", "in no object store"),
        ([], "there is no source"),
    ]:
        with pytest.raises(InputError, match=message):
            list_images(source)
