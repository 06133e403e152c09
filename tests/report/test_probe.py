import html.parser
import re
import shutil

import numpy as np
import pytest
import scipy.stats
from PIL import Image
from sklearn.metrics import average_precision_score

import jfeat
from jfeat.monitor import Monitor
from jfeat.report import controls, invariance, page, probe, probe_set, stimuli

import reference
import support
from support import normal, rings, scenes


@pytest.fixture(scope="module")
def network(run):
    return jfeat.load(run)


def test_cells_are_chosen_on_one_half_and_scored_on_the_other(network, tmp_path):
    patches = probe_set.load(support.write_patches(tmp_path / "p.npz"))
    result = probe.probe(network, patches)
    for name, layer in result["layers"].items():
        chosen, reported = (
            np.array(
                [
                    average_precision_score(labels, cell)
                    for cell in reference.encode(network, images)[name].T
                ]
            )
            for images, labels in (patches.half(0), patches.half(1))
        )
        sizes, best = np.asarray(jfeat.group_sizes(network, name)), layer["best"][0]
        assert best["cell"] == np.argmax(chosen + (sizes >= 3))
        assert best["average_precision"] == pytest.approx(reported[best["cell"]], abs=1e-3)
        assert best["interval"][0] < best["average_precision"] <= best["interval"][1]


def test_a_built_set_keeps_copies_and_subjects_in_one_half(network, tmp_path):
    for i, image in enumerate(rings(24)):
        (tmp_path / f"{i // 2:02}").mkdir(exist_ok=True)
        Image.fromarray(image).save(tmp_path / f"{i // 2:02}" / f"{i}.png")
    negatives = scenes(6, 64)[[0, 0, 1, 2, 3, 4, 5]]
    built = probe_set.build(tmp_path, negatives, network)
    assert (built.labels.sum(), len(built.labels)) == (3 * 24, 3 * 24 + 14 * 7)
    assert (built.split[built.labels].reshape(3, 12, 2) == (np.arange(12) % 2)[None, :, None]).all()
    assert (built.split[~built.labels].reshape(14, 7) == [[0, 0, 1, 0, 1, 0, 1]]).all()
    assert [len(set(built.groups[built.labels == kind])) for kind in (1, 0)] == [12, 6]
    expected = Image.fromarray(rings(1)[0]).resize(
        (32, 32), Image.BILINEAR, (11.52, 11.52, 52.48, 52.48)
    )
    np.testing.assert_allclose(
        built.images[built.labels][:2, ..., 0].astype(int)[0], expected, atol=1
    )


def test_copies_of_a_patch_do_not_narrow_its_interval():
    labels = np.arange(300) < 60
    scores = np.round(normal(300, 1) + labels[:, None], 1)  # with ties

    def interval(copies, groups):
        at = np.tile(np.arange(300), copies)
        patches = probe_set.ProbeSet(None, labels[at], np.ones(len(at)), at if groups else None)
        return probe.describe(scores[at], patches)[0]["interval"]

    rng = np.random.default_rng(1)
    drawn = np.hstack([rng.choice(60, (500, 60)), 60 + rng.choice(240, (500, 240))])
    expected = [average_precision_score(labels[at], scores[at, 0]) for at in drawn]
    np.testing.assert_allclose(interval(1, False), np.quantile(expected, [0.025, 0.975]), atol=0.03)
    np.testing.assert_allclose(interval(9, True), interval(1, False))
    assert np.ptp(interval(9, False)) < np.ptp(interval(9, True)) / 2


def test_a_set_without_positives_is_refused():
    with pytest.raises(jfeat.InputError, match="half 0 has no positives"):
        probe_set.checked(scenes(4), [0, 1, 0, 0], [0, 1, 0, 1])


def test_the_svm_control_finds_a_class_that_pixels_show():
    labels = np.arange(600) % 3 == 0
    images = 128 + 20 * normal(600, 4, 4) + 50 * labels[:, None, None] * np.eye(4)
    patches = probe_set.checked(images, labels, np.arange(600) % 2)
    assert probe.describe(controls.svm_responses(patches), patches)[0]["average_precision"] > 0.95


def test_screening_many_cells_chooses_the_same(network, tmp_path, monkeypatch):
    patches = probe_set.load(support.write_patches(tmp_path / "p.npz"))
    expected = probe.probe(network, patches, layer="simple2")["layers"]["simple2"]
    monkeypatch.setattr(probe, "SCREENS", ((9, 10), (4, 10)))
    found = probe.probe(network, patches, layer="simple2")["layers"]["simple2"]
    assert (len(found["ranking"]), len(expected["ranking"])) == (4, 20)
    assert found["ranking"][0] == expected["ranking"][0]


def test_half_width_is_interpolated_and_unbroken():
    assert invariance.half_width(np.arange(7.0), np.array([0, 1, 4, 3, 1, 4, 0])) == pytest.approx(
        3.5 - 4 / 3, abs=0.02
    )


def test_objects_move_as_labelled(network):
    image = np.zeros((1, 100, 100), np.uint8)
    image[0, 46:54, 56:64] = 255  # 5 patch pixels right of the middle
    moved = invariance.moved(probe_set.Pictures(image, network, Monitor()), np.array([0]))

    def centre(name, step):
        patch = moved[name][np.abs(invariance.STEPS[name] - step).argmin(), 0, ..., 0].astype(float)
        return [(axis * patch).sum() / patch.sum() - 15.5 for axis in np.indices(patch.shape)]

    steps = zip(invariance.STEPS, (3, -4, 1, 60), strict=True)
    np.testing.assert_allclose(
        [centre(*step) for step in steps], [[0, 8], [-4, 5], [0, 10], [-4.33, 2.5]], atol=0.15
    )


def test_preferred_stimuli_beat_real_images(network):
    preferred = invariance.preferred_stimuli(network, "simple2", [0, 1, 2])
    assert (
        np.diag(jfeat.encode(network, preferred))
        > np.quantile(jfeat.encode(network, scenes(100)), 0.95, axis=0)[:3]
    ).all()


def test_top_stimuli_are_the_strongest_of_each_image(network, folder, monkeypatch):
    monkeypatch.setattr(stimuli, "KEPT", 30)
    crops = jfeat.Crops(folder, support.TINY, "1x1")
    found = stimuli.top_stimuli(network, crops, {"simple2": [3], "complex2": [1]}, 5000)
    everything, images = map(np.concatenate, zip(*crops.stream(5000), strict=True))
    for (name, cell), top in found.items():
        responses = np.asarray(jfeat.encode(network, everything, name))[:, cell]
        best = np.array([responses[images == image].max() for image in range(40)])
        np.testing.assert_array_equal(top.images, np.argsort(-best)[:30])
        np.testing.assert_allclose(
            jfeat.encode(network, top.crops, name)[:, cell], best[top.images], atol=1e-3
        )
    expected = scipy.stats.skew(jfeat.encode(network, everything, "complex2"))
    np.testing.assert_allclose(
        stimuli.selectivity(network, crops, "complex2", 5000), expected, atol=1e-3
    )


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_report_stands_alone_and_shows_names_as_text(network, run, tmp_path):
    out = shutil.copytree(run, tmp_path / "run")
    support.scene(0, 64, 64).save(tmp_path / "<b>x&y.jpg")
    plain = Page(page.write_report(out, tmp_path / "<b>x&y.jpg", crops=200))
    assert "<b>x&y.jpg" in plain.text
    assert "Figure 4" not in plain.text
    assert "Its sources: 40 images." in plain.text
    assert not plain.tags & {"b", "script", "link"}
    probe.save(
        out,
        "rings",
        probe.probe(network, probe_set.load(support.write_patches(tmp_path / "p.npz"))),
    )
    probed = Page(page.write_report(out, crops=200))
    assert all(
        f"Figure {number}" in probed.text for number in ("3a", "3b", "3c", "4a", "4b", "4c", "4d")
    )
    ranked = re.findall(r"Cell \d+: average precision (\S+) for rings", probed.text)[4:]
    assert len(ranked) == 20
    assert ranked == sorted(ranked, reverse=True)
    assert all(link.startswith("data:image/png") for link in probed.links)
