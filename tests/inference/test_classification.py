import json
import shutil

import numpy as np
import pytest
from PIL import Image

import jfeat
from jfeat.inference import classification
from jfeat.report import classifiers, page

import support


def write_stripes(folder, count, seed):
    """Two classes of any phase and size, which no line through the pixels parts."""
    rng = np.random.default_rng(seed)
    for name in ("<across>", "down"):
        (folder / name).mkdir(parents=True)
        for i in range(count):
            side = int(rng.integers(32, 70))
            wave = np.sin(np.arange(side) * rng.uniform(15, 40) / side + rng.uniform(0, 7))
            pixels = 128 + 60 * wave + rng.normal(0, 10, (side, side))
            image = Image.fromarray((pixels if name == "down" else pixels.T).astype(np.uint8))
            image.save(folder / name / f"{i}.png")
    return folder


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A one-layer run without groups, its classifier's result, and where the images are."""
    root = tmp_path_factory.mktemp("classes")
    train, test = write_stripes(root / "train", 60, 0), write_stripes(root / "test", 20, 1)
    shutil.copy(test / "down/0.png", test / "loose.png")
    layer = jfeat.LayerConfig(
        size=6, stride=4, crops=64, cells=12, iterations=2, activation="relu", groups=None
    )
    support.train(train, jfeat.Config(layers=(layer,)), out=root / "run")
    return root / "run", classifiers.classify(root / "run", train=train, test=test, name="s"), root


def test_features_beat_the_pixel_control(trained):
    run, result, root = trained
    assert json.loads((run / "classifiers/s.json").read_text())["confusion"] == [[20, 0], [0, 20]]
    assert (result["images"], result["labelled"], result["accuracy"]) == (41, 40, 1)
    assert result["pixel_accuracy"] < 0.8
    assert result["predictions"][str(root / "test/loose.png")] == "down"


def test_a_saved_classifier_labels_new_images_without_training(trained, tmp_path, monkeypatch):
    run, result, root = trained
    monkeypatch.delattr(classification, "fit_readout")
    again = classifiers.classify(
        run, test=root / "test", name="s", out=tmp_path / "s.json", mesh="1x1"
    )
    assert again["predictions"] == result["predictions"]
    assert again["pixel_accuracy"] == result["pixel_accuracy"]


def test_the_report_shows_the_network_and_its_classifier(trained):
    text = page.write_report(trained[0], crops=300).read_text()
    order = [
        "6 × 6 × 1 of pixels",
        "first crops that it saw",
        "Classifier: s",
        "100.0%",
        "selectivity",
    ]
    assert sorted(order, key=text.index) == order


def test_bad_input_is_named(trained, run, tmp_path):
    own, _, root = trained
    other = shutil.copytree(run, tmp_path / "other")
    shutil.copytree(own / "classifiers", other / "classifiers")
    for where, options, message in [
        (own, {}, "--train on, to --test"),
        (own, {"train": root / "train/down"}, "each class in its own folder"),
        (own, {"train": support.scenes(4)}, "no label"),
        (own, {"train": root / "train", "layers": ["complex1"]}, "choose from simple1"),
        (own, {"test": root / "test"}, "give --train to make one"),
        (own, {"test": root / "test", "name": "s", "grid": 2}, "keeps its layers"),
        (own, {"test": root / "test", "name": "../s"}, "use letters"),
        (other, {"test": root / "test", "name": "s"}, "of another model"),
    ]:
        with pytest.raises(jfeat.InputError, match=message):
            classifiers.classify(where, **options)
