"""Real processes, on loopback, that fail in the ways that clusters do."""

import json
import shutil
import signal
import socket
import sys
import time

import numpy as np
import psutil
import pytest

import jfeat
from jfeat.runs.folder import Run

import support
from support import JFEAT, ROOT, TINY_FLAGS, finish, objectives, start

# `jfeat`, with something done to one process just after its fourth checkpoint.
SABOTAGED = """
import itertools, os, resource, signal, sys, time
from jfeat import cli
from jfeat.runs.folder import Run

def full_disk():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

faults = {
    "raise": lambda: 1 / 0,
    "hang": lambda: time.sleep(300),
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "term": lambda: os.kill(os.getpid(), signal.SIGTERM),
    "full": full_disk,
}
save, count = Run.save, itertools.count(1)
def sabotaged(*arguments):
    save(*arguments)
    if next(count) == 4 and os.environ.get("JFEAT_PROCESS", "1") == "1":
        faults[os.environ["FAULT"]]()
    if os.environ["FAULT"] == "hang" and len(arguments[3]) == 4:  # start-up needs longer
        os.environ["JFEAT_STALL"] = "10"
Run.save = sabotaged
cli.main()
"""


def pair(*command, **env):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    return [
        start(*command, JFEAT_COORDINATOR=address, JFEAT_PROCESSES=2, JFEAT_PROCESS=i, **env)
        for i in (0, 1)
    ]


def training(source, out):
    return ["train", source, "--out", out, *TINY_FLAGS]


@pytest.mark.parametrize("fault", ["raise", "hang", "kill", "term"])
def test_when_one_of_two_processes_fails_both_exit_and_a_checkpoint_loads(fault, folder, tmp_path):
    for process in pair(sys.executable, "-c", SABOTAGED, *training(folder, tmp_path), FAULT=fault):
        finish(process, 143 if fault == "term" else None, timeout=150)
    _, partial, _ = Run(tmp_path).restore()
    assert partial.iterations == 2


def test_a_full_disk_leaves_the_last_checkpoint_whole(folder, tmp_path):
    output = finish(
        start(sys.executable, "-c", SABOTAGED, *training(folder, tmp_path), FAULT="full"), 2
    )
    assert "jfeat: cannot write a checkpoint" in output
    assert "ERROR:absl" not in output
    assert Run(tmp_path).restore()[1].iterations == 2


@pytest.mark.slow
def test_kill_9_at_any_moment_changes_nothing_and_no_port_is_open(folder, tmp_path):
    finish(start(*JFEAT, *training(folder, tmp_path / "whole")))
    out, done = tmp_path / "killed", 0
    for delay in (0.0, 0.03, 0.11):
        process = start(*JFEAT, *training(folder, out))
        while process.poll() is None and not (
            (out / "metrics.jsonl").exists() and len(support.metrics(out)) > done
        ):
            time.sleep(0.005)
        assert not psutil.Process(process.pid).net_connections("inet")
        time.sleep(delay)
        process.send_signal(signal.SIGKILL)
        finish(process, None)
        done = len(support.metrics(out))
    assert "resuming" in finish(start(*JFEAT, *training(folder, out)))
    assert (out / "model.safetensors").read_bytes() == (
        tmp_path / "whole" / "model.safetensors"
    ).read_bytes()


@pytest.mark.slow
def test_two_processes_share_three_files_of_which_one_is_unreadable(tmp_path):
    folder = support.write_scenes(tmp_path / "images", 3)
    (folder / "001.png").write_text("broken")
    launcher = [sys.executable, ROOT / "launch" / "local.py", "-n", 2, "--pin", "--"]
    output = finish(
        start(
            *launcher, *JFEAT, *training(folder, tmp_path / "two"), JFEAT_CACHE=tmp_path / "cache"
        )
    )
    assert output.count("001.png") == 1
    assert [len(np.load(p)["facts"]) for p in tmp_path.glob("cache/thumbnails/*/*.npz")] == [2, 2]
    jfeat.train(folder, support.TINY, out=tmp_path / "one", mesh="1x1", progress=False)
    np.testing.assert_allclose(
        objectives(tmp_path / "two")[:3], objectives(tmp_path / "one")[:3], rtol=1e-3
    )


SHARDED = """
import sys, jax, numpy as np, jfeat
jfeat.start_hosts()
mesh = jfeat.make_mesh(sys.argv[1])
x = np.random.default_rng(0).normal(size=(400, 5)).astype(np.float32)
rows = jax.make_array_from_callback(x.shape, jax.NamedSharding(mesh, jax.P("data")), x.__getitem__)
fit = jfeat.fit_kmeans(jax.random.key(0), rows, 7, objective="euclidean", mesh=mesh)
print("RESULT", np.asarray(fit.centroids).tolist())
"""


def test_rows_sharded_across_hosts():
    expected = jfeat.fit_kmeans(
        support.KEY, support.normal(400, 5), 7, objective="euclidean", mesh="1x1"
    )
    for process in pair(sys.executable, "-c", SHARDED, "2x2", JAX_NUM_CPU_DEVICES=2):
        found = json.loads(finish(process).partition("RESULT")[2].splitlines()[0])
        np.testing.assert_allclose(found, expected.centroids, atol=1e-4)


def test_every_command_runs_on_two_hosts(run, folder, tmp_path):
    out = shutil.copytree(run, tmp_path / "run")
    np.save(tmp_path / "x.npy", support.normal(50, 3))
    other = support.write_scenes(tmp_path / "other", 5)
    commands = [
        ["probe", out, "--patches", support.write_patches(tmp_path / "p.npz"), "--mesh", "1x2"],
        ["encode", out, folder, "--out", tmp_path / "y.npy"],
        [
            "kmeans",
            tmp_path / "x.npy",
            "--k",
            3,
            "--objective",
            "spherical",
            "--top",
            2,
            "--out",
            tmp_path / "k",
        ],
        ["report", out, "--crops", 300],
        ["detect", out, folder, "--out", tmp_path / "boxes.json"],
        ["classify", out, "--train", folder, other, "--test", other],
    ]
    lines = [list(map(str, command)) for command in commands]
    script = f"import sys; from jfeat import cli\nfor sys.argv[1:] in {lines}: cli.main()"
    outputs = [finish(process) for process in pair(sys.executable, "-c", script)]
    assert [output.count("Wrote") for output in outputs] == [6, 0]
    assert len(json.loads((tmp_path / "boxes.json").read_text())) == 40
    assert np.load(tmp_path / "y.npy").shape == (40, 20)
