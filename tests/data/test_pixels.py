"""Numbers of any depth, range and layout look like their 8-bit form."""

import imagecodecs
import ml_dtypes
import numpy as np
import pytest
from PIL import Image

from jfeat import InputError
from jfeat.data import list_images, read_image

from gathered import encoded, laid_out, npy, pictures, seen, tiff

GREY, COLOUR = pictures(5), np.stack([pictures(5, seed) for seed in range(3)], axis=3)

FORMS = {
    **{
        f"{bits} bits in 16": lambda a, top=2**bits - 1: np.rint(a * (top / 255)).astype(np.uint16)
        for bits in (8, 10, 11, 12, 14, 16)
    },
    "a narrow band": lambda a: 30_000 + 4 * a.astype(np.uint16),
    "signed 8": lambda a: (a.astype(int) - 128).astype(np.int8),
    "signed 16": lambda a: (257 * a.astype(int) - 2**15).astype(np.int16),
    "half of signed 16": lambda a: 128 * a.astype(np.int16),
    "32 bits": lambda a: a.astype(np.uint32) * 0x01010101,
    "12 bits in 32": lambda a: a.astype(np.int32) * 16,
    "0 to 1": lambda a: a / 255,
    "half floats": lambda a: (a / 255).astype(np.float16),
    "0 to 1.15": lambda a: np.float32(a / 255 * 1.15),
    "-1 to 1": lambda a: np.float32(a / 127.5 - 1),
    "standardised": lambda a: np.float32((a - 110.0) / 58),
    "floats to 255": np.float32,
    "tiny": lambda a: a * 1e-45,
    "huge": lambda a: a * 1e300,
}


def assert_near(found, expected, levels=1):
    np.testing.assert_allclose(np.asarray(found, int), expected, atol=levels)


@pytest.mark.parametrize("images", [GREY, COLOUR], ids=["grey", "colour"])
@pytest.mark.parametrize("form", FORMS)
def test_arrays_items_and_files_share_one_rule(form, images, tmp_path):
    values, colour = FORMS[form](images), images.ndim == 4
    kind = {"photometric": "rgb" if colour else "minisblack", "compression": "zlib"}
    files = {"stack.npy": npy(values), "pages.tif": tiff(values, **kind)}
    files |= {f"tiffs/{i}.tif": tiff(a, **kind) for i, a in enumerate(values)}
    files |= {f"arrays/{i}.npy": npy(a) for i, a in enumerate(values)}
    if values.dtype == np.uint16:
        files |= {f"pngs/{i}.png": imagecodecs.png_encode(a) for i, a in enumerate(values)}
    for source in (values, list(values), *laid_out(tmp_path, files).iterdir()):
        found, account = seen(source, 3 if colour else 1)
        assert_near(found, images)
        assert not account.unused


def test_one_scale_for_a_whole_array_or_tiff(tmp_path):
    images = GREY.copy()
    images[0] //= 200  # a dark image is not one in 0-1
    images[1] //= 10
    (tmp_path / "a.tif").write_bytes(tiff(images.astype(np.uint16) * 257))
    for source in (images, np.float32(images), list(images / 255), tmp_path / "a.tif"):
        assert_near(seen(source)[0], images, 0)
    assert_near(seen(images.astype(ml_dtypes.bfloat16))[0], images, 0)


def test_an_image_beyond_the_scale_of_the_sample_is_not_clipped():
    values = np.resize(GREY / 255, (2000, 30, 40))
    values[1] *= 255
    assert_near(seen(values)[0][:5], GREY, 0)


def test_a_hot_pixel_does_not_darken_an_image(tmp_path):
    image = pictures(1, shape=(90, 120))[0]
    values = image.astype(np.uint16) * 4
    values[40, 40], image[40, 40] = 65535, 255
    (tmp_path / "a.png").write_bytes(encoded(values))
    assert_near(read_image(tmp_path / "a.png"), image)


def test_masks_of_0_and_1(tmp_path):
    masks = GREY > 127
    laid_out(tmp_path, {f"{i}.png": encoded(np.uint8(mask)) for i, mask in enumerate(masks)})
    for source in (masks, np.uint8(masks), [Image.fromarray(np.uint8(a)) for a in masks], tmp_path):
        assert_near(seen(source)[0], 255 * masks, 0)


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        (65535 - 257 * GREY[0].astype(np.uint16), {"photometric": "miniswhite"}, GREY[0]),
        (257 * GREY[0].T.astype(np.uint16), {"extratags": [(274, 3, 1, 5)]}, GREY[0]),
        (GREY[0].astype(np.uint16) * 16, {"bitspersample": 12}, GREY[0]),
        (np.float32(COLOUR[0]), {"photometric": "rgb", "compression": "lzw"}, COLOUR[0]),
        (np.uint16(COLOUR[0]).transpose(2, 0, 1), {"photometric": "rgb"}, COLOUR[0]),
        (np.uint16(np.dstack([COLOUR[0], 0 * GREY[0]])), {"extrasamples": [0]}, COLOUR[0]),
        (
            np.uint16(np.dstack([COLOUR[0], 0 * GREY[0]])),
            {"extrasamples": [2]},
            0 * COLOUR[0] + 255,
        ),
        (257 * np.uint16(np.dstack([~COLOUR[0], 0 * GREY[0]])), {"photometric": 5}, COLOUR[0]),
    ],
    ids=["white is 0", "turned", "packed", "lzw", "planes", "infrared", "alpha", "cmyk"],
)
def test_tiffs_that_pillow_misreads(values, options, expected, tmp_path):
    (tmp_path / "a.tif").write_bytes(tiff(values, **options))
    assert_near(read_image(tmp_path / "a.tif", colour=expected.ndim == 3), expected)


def test_items_in_any_usual_form(tmp_path):
    first, files = COLOUR.transpose(0, 3, 1, 2), [encoded(a) for a in COLOUR]
    laid_out(tmp_path, {f"{i}.png": data for i, data in enumerate(files)})
    forms = [
        first,
        list(first),
        [(a, 1) for a in first],  # 1 is also a file descriptor
        [(1, a) for a in COLOUR],
        [(Image.fromarray(a), "cat") for a in COLOUR],
        [(tmp_path / f"{i}.png", 0) for i in range(5)],
        [{"mask": GREY[0], "img": a} for a in COLOUR],
        [{"jpg": data, "cls": b"3", "__key__": "a"} for data in files],
        [{"bytes": data, "path": None} for data in files],
        [{"image": {"bytes": None, "path": str(tmp_path / f"{i}.png")}} for i in range(5)],
        files,
    ]
    for form in forms:
        assert_near(seen(form, 3)[0], COLOUR, 0)
    assert len(list_images([GREY, GREY[:3], tmp_path])) == 13


def test_what_is_ambiguous_is_said(tmp_path):
    three = GREY[:3]
    laid_out(tmp_path, {"two/a.npy": npy(three), "two/b.npy": npy(three), "a.npy": npy(three)})
    for source, count, note in [
        (three, 3, "taken as 3 grey images; give [1, 3, h, w]"),
        (tmp_path / "a.npy", 3, "taken as 3 grey images"),
        ([three, three], 2, "taken as one colour image; give [3, h, w, 1]"),
        (tmp_path / "two", 2, "taken as one colour image"),
    ]:
        images, account = seen(source)
        assert len(images) == count
        assert note in account.notes[0]
    with pytest.raises(InputError, match="could be clips or bands; reshape"):
        list_images(np.zeros((2, 8, 30, 40)))
    (why,) = seen([{"left": GREY[0], "right": GREY[1]}])[1].unused.values()
    assert "['left', 'right']; put its image under 'image'" in why
    (why,) = seen([GREY[0], GREY[1] * np.nan])[1].unused.values()
    assert "NaN" in why
