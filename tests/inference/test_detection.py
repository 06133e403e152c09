import json
import shutil

import numpy as np
import pytest
from PIL import Image

import jfeat
from jfeat import grouping, whitening
from jfeat.inference import boxes, detection, pyramid
from jfeat.network import Field, make_layer
from jfeat.report import hits, probe, probe_set

import support

PATTERN = support.scene(7, 32, 32).resize((128, 128), Image.Resampling.BICUBIC)


@pytest.fixture(scope="module")
def probed(run, tmp_path_factory):
    """A run whose top cell 0 is made from `PATTERN`, and a probe for that."""
    network, crop = jfeat.load(run), np.asarray(PATTERN.resize((32, 32)))[None]
    moved = np.concatenate([np.roll(crop, (y, x), (1, 2)) for y in (-3, 0, 3) for x in (-3, 0, 3)])
    below, others = network.lowest(1), support.scenes(200)
    field = Field(4, 4, 0.01, 0.5)
    x, background = (
        jfeat.network.inputs(field, jfeat.network.forward(below, a))[:, 0] for a in (moved, others)
    )
    whitener = whitening.fit(whitening.moments(background), eps=0.3)
    filters = np.asarray(jfeat.arrays.unit(whitening.apply(whitener, x)))
    groups = grouping.Groups(np.arange(9)[None], np.zeros(1, bool), 9)
    network, out = (
        below.stack(make_layer(field, whitener, filters, groups, activation="linear")),
        tmp_path_factory.mktemp("probed"),
    )
    jfeat.save(network, out)
    patches = probe_set.checked(
        np.concatenate([moved, moved, others]), np.arange(218) < 18, np.arange(218) % 2
    )
    probe.save(out, "pattern", probe.probe(network, patches, mesh="1x1"))
    return out


def planted(size, x, y, side):
    image = Image.new("L", size, 128)
    image.paste(PATTERN.resize((side, side)), (x, y))
    return image


def test_boxes_are_in_the_upright_originals_pixels(probed, tmp_path):
    folder, out = tmp_path / "images", tmp_path / "hits.json"
    folder.mkdir()
    truth = {"wide.png": (790, 40, 64), "turned.jpg": (21, 170, 107)}
    planted((900, 130), *truth["wide.png"]).save(folder / "wide.png")  # wider than a canvas
    exif = Image.Exif()
    exif[0x112] = 6
    planted((200, 300), *truth["turned.jpg"]).rotate(90, expand=True).save(
        folder / "turned.jpg", exif=exif
    )
    Image.new("L", (9, 9)).save(folder / "tiny.png")
    (folder / "cut.png").write_bytes((folder / "wide.png").read_bytes()[:200])
    hits.detect_to_file(probed, folder, None, out, folder=tmp_path / "pictures")
    found = {name.rsplit("/")[-1]: own for name, own in json.loads(out.read_text()).items()}
    assert found.pop("tiny.png") == []
    assert found.keys() == truth.keys()
    for name, (x, y, side) in truth.items():
        corner, size = np.reshape(found[name][0]["box"], (2, 2))
        np.testing.assert_allclose(corner + size / 2, np.add([x, y], side / 2), atol=side / 8)
        np.testing.assert_allclose(size, side, rtol=0.25)
    assert sorted(path.name[7:] for path in (tmp_path / "pictures").iterdir()) == [
        "turned.png",
        "wide.png",
    ]


def test_hits_do_not_depend_on_the_other_images(probed):
    network = jfeat.load(probed)
    detector = probe.detector(probe.named(probed, network, "pattern"))
    images = [support.scene(i, 100 + 37 * i, 330 - 20 * i) for i in range(9)]
    together = list(detection.detect(network, detector, images, min_score=0).values())
    for i in (0, 8):
        (alone,) = detection.detect(network, detector, [images[i]], min_score=0).values()
        assert len(alone) == len(together[i]) > 0
        np.testing.assert_allclose(
            [h["box"] for h in alone], [h["box"] for h in together[i]], atol=0.11
        )


def test_canvases_hold_every_window_once_and_waste_little():
    grid, rng = pyramid.Grid(32, 7), np.random.default_rng(0)
    shapes = [(1500, 800), *rng.integers(20, 500, (60, 2))]
    pieces = [
        piece
        for i, shape in enumerate(shapes)
        for piece in pyramid.pieces_of(i, np.zeros(shape, np.uint8), grid, 32)[1]
    ]
    assert (
        sum(p.rows * p.columns for p in pieces if p.zoom == 1 and p.pyramid.number == 0)
        == 210 * 110
    )
    placed, filled = [], []
    for layout in pyramid.layouts(pieces, grid):
        covered = np.zeros((grid.pixels(pyramid.CANVAS),) * 2, int)
        for piece, row, column in layout:
            height, width = piece.pixels(grid).shape
            covered[7 * row : 7 * row + height, 7 * column : 7 * column + width] += 1
            assert max(row + piece.rows, column + piece.columns) <= pyramid.CANVAS
            placed.append(id(piece))
        assert covered.max() == 1
        filled.append(covered.mean())
    assert sorted(placed) == sorted(map(id, pieces))
    assert np.median(filled) > 0.75


def test_votes_equal_those_of_all_pairs(monkeypatch):
    monkeypatch.setattr(boxes, "AT_ONCE", 50)
    rng = np.random.default_rng(0)
    squares = np.column_stack([rng.uniform(0, 150, (600, 2)), 2 ** rng.uniform(4, 7, 600)])
    weights, (x, y, side) = rng.random(600), squares.T
    across, down = (np.minimum.outer(a + side, a + side) - np.maximum.outer(a, a) for a in (x, y))
    shared = across.clip(0) * down.clip(0)
    overlap = shared / (np.add.outer(side**2, side**2) - shared)
    votes = np.where(overlap > boxes.VOTES_FROM, overlap, 0) * weights
    scores, sums = boxes._votes(squares, weights)
    np.testing.assert_allclose(scores, votes.sum(1))
    np.testing.assert_allclose(sums, votes @ squares)


def test_bad_input_is_named(probed, run, folder, tmp_path):
    out, mine = tmp_path / "hits.json", tmp_path / "mine.json"
    mine.write_text("{}")
    old = shutil.copytree(probed, tmp_path / "old")
    (old / "probes/pattern.json").write_text(
        (old / "probes/pattern.json").read_text().replace("floor", "x")
    )
    for arguments, options, message in [
        ((run, folder, None, out), {}, "run jfeat probe first"),
        ((probed, folder, "cats", out), {}, "probes: pattern"),
        ((old, folder, None, out), {}, "probe again"),
        ((probed, folder, None, mine), {}, "jfeat did not write it"),
        ((probed, folder, None, out), {"smallest": 2}, "8 pixels or more"),
        ((probed, folder, None, out), {"layer": "simple1"}, "choose from simple2"),
    ]:
        with pytest.raises(jfeat.InputError, match=message):
            hits.detect_to_file(*arguments, **options)
    assert not out.exists()
