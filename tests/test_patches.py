import jax
import numpy as np
import pytest
from PIL import Image

from jfeat import InputError, patches

import reference
from support import KEY, normal, scene


@pytest.mark.parametrize(("size", "stride"), [(8, 8), (5, 5), (4, 3), (3, 7), (17, 1)])
@pytest.mark.parametrize("shape", [(2, 17, 24), (2, 17, 24, 3)])
def test_extract_matches_the_reference(shape, size, stride):
    images = normal(*shape)
    np.testing.assert_array_equal(
        patches.extract(images, size=size, stride=stride), reference.extract(images, size, stride)
    )


def test_a_patch_larger_than_the_image_is_refused():
    with pytest.raises(InputError, match="choose 1 to 8"):
        patches.extract(np.zeros((1, 8, 8)), size=9, stride=1)


@pytest.mark.parametrize("box", [(0, 0, 32), (0, 20, 70), (10.3, 41.7, 48.2), (50, 70, 20)])
def test_crops_match_pillow_whatever_the_padding(box):
    image, (top, left, side) = scene(0, 90, 70), box
    padded = np.pad(np.asarray(image), ((0, 9), (0, 5)), constant_values=255)[None]
    expected = image.convert("F").resize(
        (32, 32), Image.BILINEAR, (left, top, left + side, top + side)
    )
    found = patches.crop(padded, np.float32([box]), size=32, shapes=np.array([[70, 90]]))
    np.testing.assert_allclose(found[0], expected, atol=0.02)


def test_boxes_fit_and_their_sides_are_log_uniform():
    boxes = jax.vmap(lambda key: patches.random_box(key, np.array([96, 128]), size=32))(
        jax.random.split(KEY, 4000)
    )
    assert (boxes >= 0).all()
    assert (boxes[:, :2] + boxes[:, 2:] <= np.array([[96, 128]]) + 1e-3).all()
    np.testing.assert_allclose(
        np.quantile(boxes[:, 2], [0, 0.5, 1]), [32, (32 * 96) ** 0.5, 96], rtol=0.03
    )
