import csv
import json
import shutil

import numpy as np
import pytest

import jfeat
from jfeat import InputError
from jfeat.studies import sweep
from jfeat.studies.comparison import Comparison

import support
from support import TINY

SWEEP = """
sources = "../photos"
seeds = [0, 1]
[settings]
mirror = true
[grid]
layers.1.cells = [256, 512]
[variants.plain]
[variants."no whitening"]
"layers.1.whiten" = "none"
"""


def test_a_file_expands_to_every_combination(tmp_path):
    (tmp_path / "s.toml").write_text(SWEEP)
    points, patches = sweep.read(str(tmp_path / "s.toml"))
    assert (len(points), patches, points[0].sources) == (8, None, [f"{tmp_path}/../photos"])
    assert points[-1].name == "no_whitening,layers.1.cells=512,seed=1"
    expected = jfeat.Config(seed=1, mirror=True).with_layer(1, cells=512, whiten="none")
    assert points[-1].config == expected


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[256, 512]", "256", "give a list"),
        ("[256, 512]", "[256, 256]", "two runs have one name"),
        ("[256, 512]", "[256, 5]", "cells=5,seed=0: layers.1: groups is 128"),
        ("seeds", "seed", "did you mean seeds"),
        ("layers.1.whiten", "layers.1.cells", "which the sweep varies"),
    ],
)
def test_mistakes_fail_before_any_run(old, new, message, tmp_path):
    (tmp_path / "s.toml").write_text(SWEEP.replace(old, new))
    with pytest.raises(InputError, match=message):
        sweep.read(str(tmp_path / "s.toml"))


def test_a_slurm_array_gives_each_task_its_part(monkeypatch):
    for name, value in {"ID": 3, "MIN": 1, "MAX": 4, "COUNT": 4}.items():
        monkeypatch.setenv(f"SLURM_ARRAY_TASK_{name}", str(value))
    assert (sweep.part_of(None), sweep.part_of("0/2")) == ((2, 4), (0, 2))


@pytest.fixture(scope="module")
def swept(folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("sweep")
    patches = str(support.write_patches(out / "rings.npz"))
    points = sweep.expand(TINY, [str(folder)], seeds=[0, 1], grid={"layers.1.damping": [9.0, 1.0]})
    parts = [sweep.run(points, out, patches=patches, mesh="1x1", part=(i, 3)) for i in range(3)]
    assert [len(part) for part in parts] == [1, 1, 2]
    return out, points


def test_runs_share_lower_layers_and_finished_ones_are_skipped(swept, run, monkeypatch):
    out, points = swept
    reused = [json.loads((out / p.name / "config.json").read_text())["reused"] for p in points]
    assert [own and own["layers"] for own in reused] == [None, 1, None, 1]
    support.assert_same(jfeat.load(out / points[1].name), jfeat.load(run))
    with pytest.raises(InputError, match=r"holds another run: .*mirror"):
        sweep.run([points[0]._replace(config=jfeat.Config(mirror=True, layers=TINY.layers))], out)
    monkeypatch.setattr(sweep, "train", None)
    assert len(sweep.run(points, out)) == 4


def test_compare_shows_what_differs_and_the_spread_over_seeds(swept, tmp_path):
    out, points = swept
    odd = shutil.copytree(out, tmp_path / "=<b>")
    found = Comparison([odd])
    assert found.differing == ["seed", "layers.1.damping"]
    figures = ["seconds", "objective", "rings/simple2", "rings/complex2"]
    heading, _, damped = found.by_group()
    assert heading == ["group", "layers.1.damping", "runs", *figures]
    low, high = sorted(support.objectives(out / point.name)[-1] for point in points[::2])
    assert damped[1:3] == ["9", "2"]
    assert damped[4] == f"{(low + high) / 2:.5g} ({low:.5g} to {high:.5g})"
    assert damped[4] in str(found)

    files = tmp_path / "runs.csv", tmp_path / "runs.html"
    for _ in range(2):  # it may replace its own
        found.write(*files)
    rows = list(csv.DictReader(files[0].read_text().splitlines()))
    probed = json.loads((out / points[3].name / "probes/rings.json").read_text())["layers"]
    assert float(rows[1]["rings/simple2"]) == probed["simple2"]["best"][0]["average_precision"]
    assert np.isclose(float(rows[1]["objective"]), support.objectives(out / points[3].name)[-1])
    assert "=&lt;b&gt;" in files[1].read_text()
    assert "data:image/png" in files[1].read_text()
    files[0].write_text("run,mine")
    with pytest.raises(InputError, match="jfeat did not write it"):
        found.write(*files)
