import numpy as np
import pytest

from jfeat.data import list_images

from gathered import decoded, zipped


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
    assert (len(found.shapes), found.faults) == (3, {})


def test_a_video_without_a_suffix_in_a_zip(tmp_path):
    path = write_video(tmp_path / "a.mkv")
    (tmp_path / "a.zip").write_bytes(zipped({"clip": path.read_bytes()}))
    assert list_images(tmp_path / "a.zip").names[2].endswith("a.zip/clip@2.000s")
    np.testing.assert_array_equal(decoded(tmp_path / "a.zip").pixels, decoded(path).pixels)
