"""What commit 66b2a73 wrote, from `images.npy` with the tiny config: a model of version 1, its
responses, and a run that stopped after the second layer's first iteration. These must open in every
later jfeat."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import jfeat
from jfeat.runs.folder import Run

from support import assert_same, objectives

RELEASED = Path(__file__).parent / "released"


def test_the_model_opens_and_encodes():
    network, images = jfeat.load(RELEASED), np.load(RELEASED / "images.npy")[:, :32, :32]
    expected = np.load(RELEASED / "complex2.npy")
    np.testing.assert_allclose(jfeat.encode(network, images, "complex2"), expected, atol=1e-4)


def test_the_unfinished_run_resumes_to_that_model(tmp_path):
    out = shutil.copytree(RELEASED / "unfinished", tmp_path / "run")
    before, images = objectives(out), np.load(RELEASED / "images.npy")
    network = jfeat.train(images, Run(out).config(), out=out, mesh="1x1", progress=False)
    assert (len(before), objectives(out)[:4], len(objectives(out))) == (4, before, 6)
    released = jfeat.load(RELEASED)
    assert_same(network.layers[0], released.layers[0])
    np.testing.assert_allclose(network.layers[1].filters, released.layers[1].filters, atol=2e-2)


def test_images_that_are_now_read_otherwise_are_refused_with_the_reason(tmp_path):
    out = shutil.copytree(RELEASED / "unfinished", tmp_path / "run")
    with pytest.raises(jfeat.InputError, match="reads them better than the one that began the run"):
        jfeat.train(~np.load(RELEASED / "images.npy"), Run(out).config(), out=out, progress=False)


def test_a_later_checkpoint_is_refused(tmp_path):
    out = shutil.copytree(RELEASED / "unfinished", tmp_path / "run")
    latest = json.loads((out / "checkpoints/latest.json").read_text())
    latest["description"]["version"] = 99
    (out / "checkpoints/latest.json").write_text(json.dumps(latest))
    with pytest.raises(jfeat.InputError, match="upgrade jfeat"):
        Run(out).restore()
