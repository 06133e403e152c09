import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from jfeat import InputError
from jfeat.data import read_image
from jfeat.data.images import Geometry, thumbnail

from support import scene

GEOMETRY = Geometry(96, 128, 32, 1)
UPRIGHT = np.kron(np.arange(0, 240, 40, dtype=np.uint8).reshape(2, 3), np.ones((16, 16), np.uint8))
STORED = {
    1: UPRIGHT, 2: UPRIGHT[:, ::-1], 3: UPRIGHT[::-1, ::-1], 4: UPRIGHT[::-1],
    5: UPRIGHT.T, 6: UPRIGHT.T[::-1], 7: UPRIGHT.T[::-1, ::-1], 8: UPRIGHT.T[:, ::-1],
}  # fmt: skip


def saved(image, path, **options):
    image.save(path, **options)
    return read_image(path).astype(int)


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "malformed.jpg"])
def test_orientations(orientation, suffix, tmp_path):
    tags = [struct.pack("<HHII", 0x0112, 3, 1, orientation)]
    if "malformed" in suffix:  # a resolution stored as text
        tags.append(struct.pack("<HHI4s", 0x011A, 2, 4, b"abc\0"))
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags)) + b"".join(tags) + bytes(4)
    path = tmp_path / f"a.{suffix}"
    np.testing.assert_allclose(
        saved(Image.fromarray(STORED[orientation]), path, exif=exif), UPRIGHT, atol=12
    )
    np.testing.assert_allclose(thumbnail(str(path), GEOMETRY)[0].astype(int), UPRIGHT, atol=12)


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_sixteen_bits(suffix, tmp_path):
    assert saved(
        Image.fromarray(np.uint16([[0, 32768, 65535]])), tmp_path / f"a.{suffix}"
    ).tolist() == [[0, 128, 255]]


def test_cmyk_and_palettes_look_as_in_a_viewer(tmp_path):
    red = Image.new("RGB", (8, 8), (200, 30, 30))
    grey = round(0.299 * 200 + 0.701 * 30)
    np.testing.assert_allclose(saved(red.convert("CMYK"), tmp_path / "a.jpg"), grey, atol=2)
    np.testing.assert_allclose(saved(red.quantize(4), tmp_path / "a.png"), grey, atol=1)
    assert read_image(tmp_path / "a.png", colour=True)[0, 0].tolist() == [200, 30, 30]


def test_hidden_pixels_stay_hidden(tmp_path):
    a, b = (
        saved(Image.new("RGBA", (4, 4), (level, 0, 0, 0)), tmp_path / "a.png") for level in (0, 200)
    )
    np.testing.assert_array_equal(a, b)


def test_pillows_own_limits_are_left_as_they_were(tmp_path, monkeypatch):
    assert Image.MAX_IMAGE_PIXELS == 2**30 // 4 // 3
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)  # as if this were a very large photo
    image = Image.fromarray(UPRIGHT)
    np.testing.assert_allclose(saved(image, tmp_path / "a.jpg"), UPRIGHT, atol=12)
    assert (saved(image, tmp_path / "a.png", icc_profile=bytes(2**21)) == UPRIGHT).all()
    assert (Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK) == (100, 2**20)


def test_a_huge_image_is_refused_from_its_header(tmp_path):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 15_000, 15_000, 8, 0, 0, 0, 0))
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", b""))
    with pytest.raises(InputError, match=r"a\.png.*limit is 210,000,000"):
        read_image(tmp_path / "a.png")


@pytest.mark.parametrize(
    ("size", "shape"),
    [
        ((640, 480), (96, 128)),
        ((300, 900), (128, 43)),
        ((28, 28), (32, 32)),
        ((2000, 100), (32, 128)),
    ],
)
def test_thumbnails_keep_their_proportions(size, shape):
    data = io.BytesIO()
    scene(0, *size).save(data, "jpeg")
    pixels, sides, _ = thumbnail(data.getvalue(), GEOMETRY)
    assert (pixels.shape, sides) == (shape, tuple(sorted(size)))


def test_draft_decoding_matches_a_plain_resize():
    image, data = scene(0, 128, 96).resize((1001, 751)), io.BytesIO()
    image.save(data, "jpeg", quality=95)
    expected = np.asarray(image.resize((128, 96), Image.BILINEAR), float)
    assert np.abs(thumbnail(data.getvalue(), GEOMETRY)[0] - expected).mean() < 2
