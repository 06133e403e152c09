"""jfeat replaces only what jfeat wrote, and a folder has one owner at a time."""

import json
import re
import shutil
import signal
import sys
import time

import numpy as np
import pytest
import safetensors.numpy

import jfeat
from jfeat import InputError, locks, storage
from jfeat.clustering.files import cluster_files
from jfeat.clustering.ways import Learner
from jfeat.inference.encoding import encode_to_file
from jfeat.report import page, probe
from jfeat.runs.folder import Run

import support
from support import JFEAT, TINY_FLAGS, crash_after, finish, normal, scenes, start, train


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_encode_replaces_only_its_own_files(run, tmp_path):
    network, images = jfeat.load(run), tmp_path / "set"
    images.mkdir()
    np.save(images / "all.npy", scenes(5))
    (tmp_path / "link").symlink_to(images)
    (tmp_path / "classes.names.json").write_text('[\n  "cat"\n]\n')
    before = contents(tmp_path)
    for source, out, why in [
        (images, "set/all.npy", "jfeat did not write it"),
        (images, "link/all.npy", "jfeat did not write it"),
        (images / "all.npy", "link/all.npy", "is the input"),
        (images, "classes.npy", r"classes\.names\.json exists"),
    ]:
        with pytest.raises(InputError, match=why):
            encode_to_file(network, source, tmp_path / out)
    assert contents(tmp_path) == before
    (draft := images / ".a.npy.0123abcd.partial").touch()  # of a killed run
    for out in ("a.npy", "b.npy", "a.npy"):  # none of which is then taken for an image
        names = encode_to_file(network, images, images / out)
        assert np.load(images / out).shape == (len(json.loads(names.read_text())), 20) == (5, 20)
    assert not draft.exists()
    assert len(list(images.iterdir())) == 5


def test_kmeans_replaces_only_its_own_files(tmp_path):
    def cluster(file, **options):
        usual = {"iterations": 1, "tolerance": 0, "init": "rows", "weights": None, "top": None}
        how = Learner("euclidean")
        cluster_files([str(file)], 2, how, tmp_path, seed=0, mesh="1x1", **usual | options)

    np.save(rows := tmp_path / "rows.npy", normal(20, 3))
    cluster(rows, top=2)
    cluster(rows)
    assert not (tmp_path / "top_scores.npy").exists()
    for options in (
        {"file": "centroids.npy"},
        {"init": "centroids.npy"},
        {"weights": "scores.npy"},
    ):
        with pytest.raises(InputError, match="is the input"):
            cluster(**{"file": rows} | {k: str(tmp_path / name) for k, name in options.items()})
    for name in ("top_scores.npy", "labels.npy"):
        np.save(tmp_path / name, np.zeros(20, np.int32))
        before = contents(tmp_path)
        with pytest.raises(InputError, match=f"{name} exists, and jfeat did not write it"):
            cluster(rows)
        assert contents(tmp_path) == before


def test_a_users_files_in_a_run_folder_stay(folder, run, tmp_path, monkeypatch):
    crash_after(monkeypatch, 2)
    with pytest.raises(support.CrashError):
        train(folder, out=tmp_path)
    (tmp_path / "probes").mkdir()
    own = ["checkpoints/notes.txt", "report.html", "probes/cats.json"]
    for name in own:
        (tmp_path / name).write_text("{}")
    (tmp_path / ".metrics.jsonl.0123abcd.partial").touch()
    network = train(folder, out=tmp_path)
    safetensors.numpy.save_file({"a": np.ones(1)}, tmp_path / "other.safetensors")
    for write in (
        lambda: page.write_report(tmp_path),
        lambda: probe.save(tmp_path, "cats", {}),
        lambda: jfeat.save(network, tmp_path / "other.safetensors"),
    ):
        with pytest.raises(InputError, match="jfeat did not write it"):
            write()
    jfeat.save(network, tmp_path)
    assert [(tmp_path / name).read_text() for name in own] == ["{}"] * 3
    assert not list(tmp_path.glob(".*"))


def until(process, path):
    while not path.exists():
        assert process.poll() is None, finish(process)
        time.sleep(0.01)


def test_one_owner_at_a_time_and_ctrl_c(folder, tmp_path):
    command = [*JFEAT, "train", folder, "--out", tmp_path, *TINY_FLAGS]
    first = start(*command)
    until(first, tmp_path / "config.json")
    with pytest.raises(InputError, match="another jfeat is training"):
        train(folder, out=tmp_path)
    first.kill()
    finish(first, None)
    second = start(*command)
    until(second, tmp_path / "checkpoints")  # so Orbax is at work
    second.send_signal(signal.SIGINT)
    lines = finish(second, 130).split("\n")
    assert lines[-2:] == ["jfeat: interrupted; run the same command to go on", ""]
    assert all(": done in 00:" in line or line == "40 images" for line in lines[:-2]), lines
    assert len(train(folder, out=tmp_path).layers) == 2


def test_a_lease_in_an_object_store(bucket, monkeypatch):
    monkeypatch.setattr(locks, "BEAT", 0.1)
    storage.write("gs://leased/.a.lock", "of an owner that died")
    with locks.owning("gs://leased/a", "refused") as still_owned:
        with pytest.raises(InputError, match="refused"), locks.owning("gs://leased/a", "refused"):
            pass
        still_owned()
        with pytest.raises(InputError, match="refused"):
            for _ in range(200):
                storage.write("gs://leased/.a.lock", "of one that began at the same moment")
                time.sleep(0.1)
                still_owned()
    assert bucket.exists("gs://leased/.a.lock")


def test_a_run_goes_on_without_an_image_that_it_could_not_read_at_first(
    folder, tmp_path, monkeypatch
):
    images, open_file = shutil.copytree(folder, tmp_path / "images"), storage.open_file
    with monkeypatch.context() as patch:
        patch.setattr(storage, "open_file", lambda p: open_file(str(p).replace("003.png", "away")))
        expected = train(images)
        crash_after(patch, 3)
        with pytest.raises(support.CrashError):
            train(images, out=tmp_path / "run")
    support.assert_same(train(images, out=tmp_path / "run"), expected)
    assert Run(tmp_path / "run").about()["data"]["account"] == ["39 images; 1 file not used (.png)"]


def test_a_damaged_compiled_program_is_made_again(tmp_path):
    script = "from jfeat.program import program\nwith program(): import jax; jax.jit(abs)(1)"
    env = {"JFEAT_CACHE": tmp_path, "JAX_COMPILATION_CACHE_DIR": ""}
    finish(start(sys.executable, "-c", script, **env))
    (entry,) = tmp_path.glob("compiled/jit_abs-*")
    entry.write_bytes(b"cut")
    assert finish(start(sys.executable, "-c", script, **env)) == ""
    assert entry.stat().st_size > 100


def test_processes_that_share_a_disk_each_write_a_share_of_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    launcher = [sys.executable, support.ROOT / "launch/local.py", "-n", 2, "--", sys.executable]
    output = support.finish(support.start(*launcher, "-c", support.LARGE_MODEL, "run"))
    (file,) = (tmp_path / "run").iterdir()
    assert file.read_bytes() == (tmp_path / "alone.safetensors").read_bytes()
    written = [int(count) / file.stat().st_size for count in re.findall(r"wrote (\d+)", output)]
    assert written == pytest.approx([0.5, 0.5], abs=0.02)
