"""Damage gets one line that names the file and the remedy."""

import codecs
import json
import shutil

import numpy as np
import pytest

import jfeat
from jfeat import InputError
from jfeat.report import page
from jfeat.runs import model_file
from jfeat.runs.folder import Run

import support
from support import TINY, crash_after, train


def edited(*keys, to):
    def edit(data):
        value = inner = json.loads(data)
        for key in keys[:-1]:
            inner = inner[key]
        inner[keys[-1]] = to
        return json.dumps(value).encode()

    return edit


def halved(data):
    return data[: len(data) // 2]


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("config.json", halved, "restore it"),
        ("config.json", lambda _: b'{"model_type": "bert"}', "it lacks 'config'"),
        ("config.json", lambda _: b"[]", "not jfeat's"),
        ("config.json", edited("version", to=99), "upgrade jfeat"),
        ("config.json", edited("config", "crop", to="32"), "crop is '32'; give a whole number"),
        ("config.json", edited("data", "sources", to=[1]), "restore it"),
        ("metrics.jsonl", halved, "delete it"),
        ("metrics.jsonl", lambda _: b'{"stage": "kmeans", "loss": 1}\n', "delete it"),
        ("skipped.json", lambda _: b"[1]", "delete it"),
        ("probes/a.json", lambda _: b'{"chance": 1}', "probe again"),
        ("model.safetensors", halved, "copy it again"),
    ],
)
def test_a_finished_runs_files(name, damage, message, run, tmp_path):
    path = shutil.copytree(run, tmp_path / "run") / name
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(damage(path.read_bytes() if path.exists() else b""))
    with pytest.raises(InputError, match=f"{name}.*{message}") as refusal:
        page.write_report(tmp_path / "run", crops=1)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_that_a_windows_editor_saved(encoding, run, tmp_path):
    text = (run / "config.json").read_text().replace("\n", "\r\n")
    (tmp_path / "config.json").write_bytes(codecs.encode(text, encoding))
    assert Run(tmp_path).config() == TINY


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("layer1.members", lambda a: a + 48 * (a == a.max())),
        ("layer1.members", lambda a: np.where(a == a.max(), -2, a)),
        ("layer2.members", lambda a: np.pad(a, ((0, 0), (1, 0)), constant_values=-1)),
        ("layer1.members", lambda a: a[1:]),  # so layer 2 has too few inputs
        ("layer2.filters", lambda a: a[:, 1:]),
        ("layer2.mean", lambda a: a * np.nan),
    ],
)
def test_a_model_whose_arrays_cannot_be_right(name, change, run, tmp_path):
    arrays, about = model_file.flatten(jfeat.load(run))
    arrays[name] = change(arrays[name])
    (tmp_path / "model.safetensors").write_bytes(model_file.pack(arrays, about))
    with pytest.raises(InputError, match=r"model\.safetensors is damaged"):
        jfeat.load(tmp_path)


def test_a_checkpoint(folder, tmp_path, monkeypatch):
    for name, config in (("run", TINY), ("other", TINY.with_layer(0, cells=47))):
        crash_after(monkeypatch, 3)
        with pytest.raises(support.CrashError):
            train(folder, config, out=tmp_path / name)
    latest = "checkpoints/latest.json"
    damages = [
        (latest, halved),
        (latest, edited("name", to="../../other")),
        (latest, edited("description", "iterations", to=2)),
        ("checkpoints/*/*/d/*", halved),
        ("checkpoints/*/_METADATA", halved),
        (None, None),
    ]
    for number, (pattern, damage) in enumerate(damages):
        out = shutil.copytree(tmp_path / "run", tmp_path / str(number))
        if pattern is None:
            shutil.copytree(tmp_path / "other/checkpoints", out / "checkpoints", dirs_exist_ok=True)
        for path in out.glob(pattern) if pattern else ():
            path.write_bytes(damage(path.read_bytes()))
        with pytest.raises(InputError, match=r"checkpoints is damaged.*delete that folder"):
            train(folder, out=out)
    shutil.rmtree(out / "checkpoints")
    assert len(train(folder, out=out).layers) == 2
