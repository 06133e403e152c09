"""Every file, member and page is either used or accounted for."""

import bz2
import gzip
import os
import sys
import tarfile
import zipfile

import numpy as np
import pytest
import tifffile
from PIL import Image

from jfeat import InputError
from jfeat.data import archives, kinds, list_images

from gathered import encoded, laid_out, npy, npz, pictures, pngs, seen, tarred, tiff, zipped

IMAGES = pictures(12)
HALVES = pngs(IMAGES[:6]), pngs(IMAGES[6:])

COLLECTIONS = {
    "zip": {"a.zip": zipped(pngs(IMAGES, "sub\\") | {"__MACOSX/._00.png": b"?", "empty/": b""})},
    "stored zip": {"a": zipped(pngs(IMAGES), zipfile.ZIP_STORED)},
    **{
        f"tar {how}": {"a.bin": tarred(dict(reversed(pngs(IMAGES, "./").items())), how)}
        for how in ("", "gz", "bz2", "xz")
    },
    "joined tars": {"a.tar": tarred(pngs(IMAGES[::2])) + tarred(pngs(IMAGES[1::2], "z"))},
    "joined tgzs": {"a.tgz": tarred(HALVES[0], "gz") + tarred(pngs(IMAGES[6:], "z"), "gz")},
    "tar of tars": {
        "a.tar": tarred({"1.tar": tarred(HALVES[0]), "2.tgz": tarred(HALVES[1], "gz")})
    },
    "zips in a tgz": {"a.jpg": tarred({"1": zipped(HALVES[0]), "2": zipped(HALVES[1])}, "gz")},
    "npz": {"a.npz": npz(x_train=IMAGES, y_train=np.arange(12), boxes=np.ones((12, 4)))},
    "npz in a zip": {"a.zip": zipped({"b.npz": npz(images=np.asfortranarray(IMAGES))})},
    "arrays": {f"{i:02}/image.npy": npy(a) for i, a in enumerate(IMAGES)},
    "shards": {"a.npy": npy(IMAGES[:9]), "b.npy": npy(IMAGES[9:]), "labels.npy": npy(np.ones(12))},
    "pages": {"a.png": tiff(IMAGES)},
    "pages in a tar": {"a.tar": tarred({"a.tif": tiff(IMAGES, bigtiff=True, byteorder=">")})},
    "no suffixes": {name[:2]: data for name, data in pngs(IMAGES).items()},
    "compressed": {
        "a.npy.gz": gzip.compress(npy(IMAGES[:11])),
        "b": bz2.compress(HALVES[1]["05.png"]),
    },
    "captions": pngs(IMAGES) | {"00.txt": b"BMW parked", "01.txt": b"P1 car", "README": b""},
}


@pytest.mark.parametrize("kind", COLLECTIONS)
def test_a_collection_gives_all_its_images(kind, tmp_path):
    laid_out(tmp_path, COLLECTIONS[kind])
    expected = np.concatenate([IMAGES[::2], IMAGES[1::2]]) if kind == "joined tars" else IMAGES
    for source in [tmp_path, *[list(tmp_path.rglob("*.*"))] * ("." in min(COLLECTIONS[kind]))]:
        source = (
            [*source, tmp_path / "b"] if kind == "compressed" and source != tmp_path else source
        )
        images, account = seen(source if kind != "shards" else tmp_path)
        np.testing.assert_array_equal(images, expected)
        assert (account.images, account.unused) == (12, {})


def test_members_of_one_name_and_links(tmp_path):
    links = {
        "hard.png": (tarfile.LNKTYPE, "00.png"),
        "in/soft.png": (tarfile.SYMTYPE, "../hard.png"),
        "in/stored.png": (tarfile.SYMTYPE, "../.blobs/1"),
        ".blobs/1": HALVES[1]["01.png"],
        "out.png": (tarfile.SYMTYPE, "/etc/passwd"),
        "loop.png": (tarfile.SYMTYPE, "loop.png"),
    }
    path = tmp_path / "a.tgz"
    path.write_bytes(tarred(pngs(IMAGES[:1]), "gz") + tarred(pngs(IMAGES[6:7]) | links, "gz"))
    names = [name.removeprefix(f"{path}/") for name in list_images(path).names]
    assert names == ["00 (2).png", "00.png", "hard.png", "in/soft.png", "in/stored.png"]
    images, account = seen(path)
    np.testing.assert_array_equal(images, IMAGES[[6, 0, 6, 6, 7]])
    assert sorted(account.unused) == [f"{path}/loop.png", f"{path}/out.png"]


WHOLE = tarred(pngs(IMAGES))
FIFTH = WHOLE.index(b"05.png")


@pytest.mark.parametrize(
    ("data", "kept", "why"),
    [
        (WHOLE[:FIFTH] + b"?" * 100 + WHOLE[FIFTH + 100 :], [*range(5), *range(6, 12)], "damaged"),
        (b"?" * 300 + WHOLE[300:], range(1, 12), "damaged"),
        (WHOLE[: FIFTH + 100], range(5), "damaged"),
        (WHOLE[:FIFTH], range(5), "may be cut"),
        (WHOLE[: FIFTH + 700], range(5), "breaks off"),
        (gzip.compress(WHOLE[: FIFTH + 20_000], 0)[: FIFTH + 300], range(5), "breaks off"),
    ],
    ids=["bad header", "bad start", "cut header", "cut between", "cut member", "cut gzip"],
)
def test_a_damaged_tar_gives_what_is_whole_and_is_named(data, kept, why, tmp_path):
    (tmp_path / "a.tar").write_bytes(data)
    images, account = seen(tmp_path)
    np.testing.assert_array_equal(images, IMAGES[list(kept)])
    assert any("a.tar[from byte" in name and why in text for name, text in account.unused.items())


def test_everything_else_is_counted_with_its_reason(tmp_path):
    frames = [Image.fromarray(a) for a in IMAGES[:3]]
    with tifffile.TiffWriter(tmp_path / "preview.tif") as file:
        file.write(IMAGES[1, ::2, ::2], subfiletype=1)
        file.write(IMAGES[1])
    frames[0].save(tmp_path / "moving.gif", save_all=True, append_images=frames[1:])
    os.mkfifo(tmp_path / "pipe.tar")
    os.mkfifo(tmp_path / "pipe.jpg")
    (tmp_path / "again").symlink_to(tmp_path)
    (tmp_path / "gone.png").symlink_to(tmp_path / "nothing")
    whole = encoded(IMAGES[0], "jpeg")
    reasons = {
        "a.CR2": (b"II*\0\x10\0\0\0CR\x02\0", "camera raw"),
        "b.nef": (tiff(IMAGES[0]), "camera raw"),  # its preview would open
        "cut.jpg": (whole[:-200], "truncated"),
        "empty.jpg": (b"", "empty"),
        "cut.zip": (zipped(HALVES[0])[:-30], "copy it again"),
        "cut.npy": (npy(IMAGES)[:-1], "too short"),
        "pickle.npy": (npy(np.array([print], object)), "pickled"),
        "masks.npy": (npy(IMAGES), "named like labels"),
        "rows.npy": (npy(np.ones((60, 50))), "an image or a table"),
        "bands.tif": (
            tiff(np.ones((30, 40, 8), np.uint8), planarconfig=1, photometric=1),
            "8 bands",
        ),
        "a.pdf": (b"%PDF-1.4", "no image"),
    }
    side = {".git/a.png": whole, "._a.jpg": b"?", "a.json": b"{}", "a.docx": zipped(HALVES[0])}
    laid_out(tmp_path, side | {name: data for name, (data, _) in reasons.items()})
    images, account = seen(tmp_path)
    np.testing.assert_array_equal(images, IMAGES[:2])
    expected = {name: why for name, (_, why) in reasons.items()}
    expected |= {"pipe.tar": "pipe", "pipe.jpg": "pipe", "gone.png": "No such file"}
    expected |= {"moving.gif[1:]": "first frame"}
    assert sorted(map(os.path.basename, account.unused)) == sorted(expected)
    for name, why in account.unused.items():
        assert expected[os.path.basename(name)] in why, name
    assert str(account).startswith("2 images; 14 files not used (4 .npy, 3 .jpg, ")
    assert str(account).endswith("; 1 part not used; 6 side files")


def test_a_tiff_that_breaks_off(tmp_path):
    frames = [Image.fromarray(a) for a in IMAGES]
    frames[0].save(tmp_path / "a.tif", save_all=True, append_images=frames[1:])
    with tifffile.TiffFile(tmp_path / "a.tif") as file:
        end = file.pages[6].offset
    os.truncate(tmp_path / "a.tif", end)
    images, account = seen(tmp_path)
    np.testing.assert_array_equal(images, IMAGES[:6])
    assert list(account.unused) == [f"{tmp_path}/a.tif[6:]"]


def test_heic_with_and_without_its_extra(tmp_path, monkeypatch):
    smooth = Image.linear_gradient("L").resize((64, 48))
    pytest.importorskip("pillow_heif").from_pillow(smooth).save(tmp_path / "a.HEIC", quality=95)
    np.testing.assert_allclose(seen(tmp_path)[0][0], np.asarray(smooth, int), atol=4)
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    assert "pip install pillow-heif" in seen(tmp_path)[1].unused[str(tmp_path / "a.HEIC")]


def test_limits_on_nesting_expansion_and_size(tmp_path, monkeypatch):
    data, path = HALVES[0]["00.png"], tmp_path / "a.zip"
    for _ in range(4):
        data = zipped({"inner": data})
    path.write_bytes(data)
    assert len(list_images(path)) == 1
    path.write_bytes(zipped({"inner": data}))
    with pytest.raises(InputError, match="nest over 4 deep"):
        list_images(path)
    monkeypatch.setattr(archives, "GRACE", 2**16)
    zeros = bytes(2**22)
    for bomb in (
        zipped({"a": zipped({"a": zeros})}),
        gzip.compress(zeros),
        tarred({"a": zeros}, "xz"),
    ):
        path.write_bytes(bomb)
        with pytest.raises(InputError, match=r"a\.zip: it unpacks to more than"):
            list_images(path)
    path.write_bytes(zipped(HALVES[0]))
    monkeypatch.setattr(kinds, "MOST_BYTES", 10)
    assert all("the limit is 10" in why for why in seen(path)[1].unused.values())
    assert len(seen(path)[1].unused) == 6


def test_a_compressed_tar_is_unpacked_once_to_list_it_and_once_to_read_it(tmp_path, monkeypatch):
    members = {f"{i}.tif": tiff(pictures(6, i, (96, 128))) for i in range(8)}
    members |= {f"{i}.npz": npz(a=pictures(6, i, (96, 128))) for i in range(8)}
    (tmp_path / "a.tgz").write_bytes(tarred(members, "gz"))
    rewinds, rewind = [], gzip._GzipReader._rewind
    monkeypatch.setattr(gzip._GzipReader, "_rewind", lambda self: rewinds.append(rewind(self)))
    assert len(seen(tmp_path)[0]) == 96
    assert not rewinds
