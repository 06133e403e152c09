import dataclasses
import json

import pytest

import jfeat
from jfeat import InputError, config_file
from jfeat.config import FIRST_LAYER, SECOND_LAYER

from support import JFEAT, TINY, TINY_FLAGS, finish, start

THREE = """\
seed = 3  # ü
frame-rate = 2
thumbnail = [64, 80]

[[layers]]
cells = 64
whiten = "none"

[[layers]]
size = 2
components = "none"

[[layers]]
size = 2
groups = "all"
"""


@pytest.mark.parametrize(
    "saved", [str.encode, lambda s: s.replace("\n", "\r\n").encode("utf-8-sig")]
)
def test_toml_with_any_number_of_layers(saved, tmp_path):
    (tmp_path / "a.toml").write_bytes(saved(THREE))
    layers = (
        dataclasses.replace(FIRST_LAYER, cells=64, whiten="none"),
        dataclasses.replace(SECOND_LAYER, size=2, components=None),
        dataclasses.replace(SECOND_LAYER, size=2, groups="all"),
    )
    expected = jfeat.Config(seed=3, frame_rate=2, thumbnail=(64, 80), layers=layers)
    assert config_file.read(str(tmp_path / "a.toml")).config == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"[layers.1]\ncels = 3", "did you mean layers.1.cells"),
        (b"[layers]\ncells = 3", "write layers.0.cells"),
        (b"layers = 3", r"give a \[\[layers\]\] table"),
        (b'layers.0.cells = "many"', "layers.0: cells is 'many'; give a whole number"),
        (b"layers.99999999.cells = 1", "far above the top layer"),
        (b"seed = ", "line 1|end of document"),
        ("seed = 1".encode("utf-16"), "not UTF-8"),
        (b"config = 1", "give a run's config.json"),
    ],
)
def test_mistakes_are_named(text, message, tmp_path):
    (tmp_path / "a.toml").write_bytes(text)
    with pytest.raises(InputError, match=message):
        config_file.read(str(tmp_path / "a.toml"))


def test_a_run_records_its_launch_and_repeats_bit_for_bit(folder, tmp_path):
    first, again = tmp_path / "first", tmp_path / "again"
    finish(start(*JFEAT, "train", folder, "--out", first, "--seed", 5, *TINY_FLAGS))
    output = finish(start(*JFEAT, "train", "--config", first / "config.json", "--out", again))
    assert "repeated" not in output
    assert (first / "model.safetensors").read_bytes() == (again / "model.safetensors").read_bytes()
    (launch,) = json.loads((again / "config.json").read_text())["launches"]
    assert (launch["mesh"], launch["device"], launch["processes"]) == ("1x1", "cpu", 1)
    assert launch["command"][-2:] == ["--out", str(again)]
    assert launch["versions"]["jfeat"] in finish(start(*JFEAT, "--version"))

    command = "train", folder, "--config", first / "config.json", "--out", again
    cells = TINY.layers[1].cells
    refusal = finish(start(*JFEAT, *command, "--layers.1.cells", 21), 2)
    assert f"holds another run: layers.1.cells is {cells}, not 21. " in refusal
