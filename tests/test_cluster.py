"""Jobs on hosts that share nothing but a network and an object store: `make test-cluster`."""

import importlib.util
import json
import os
import re
import shutil
import sys
import tarfile
import time

import numpy as np
import pytest
from PIL import Image

import jfeat
from jfeat.studies import comparison

import reference
import support
from cluster import Cluster
from support import JFEAT, TINY_FLAGS, finish, objectives

pytestmark = pytest.mark.slow

QUICKLY = {"XLA_FLAGS": "--xla_backend_optimization_level=0"}
EXIT_SECONDS = 120  # docs/scaling.md promises this


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    if os.geteuid() or not all(map(shutil.which, ["weed", "ip", "tc"])):
        pytest.skip("needs root, iproute2, and weed from SeaweedFS")
    if not importlib.util.find_spec("s3fs"):
        pytest.skip("needs s3fs")
    home = tmp_path_factory.mktemp("cluster")
    (home / "given/tars").mkdir(parents=True)
    for number in range(6):
        with tarfile.open(home / f"given/tars/{number}.tar", "w") as tar:
            for i in range(40):
                Image.fromarray(np.asarray(support.scene(40 * number + i, 160, 120))).save(
                    home / "a.bmp"
                )
                tar.add(home / "a.bmp", f"{i}.bmp")
    centres = 9 * support.normal(6, 64, seed=1)
    np.save(home / "given/rows.npy", support.normal(120_000, 64) + centres[np.arange(120_000) % 6])
    images = np.concatenate([support.rings(400, 32), support.scenes(1600)])
    labelled = {"images": images, "labels": np.arange(2000) < 400, "split": np.arange(2000) % 2}
    np.savez(home / "given/p.npz", **labelled)
    with Cluster(home, 3) as cluster:
        cluster.build()
        cluster.start_store()
        cluster.client("s3.put('given/', 'lab/', recursive=True)")
        yield cluster


def commands(given, out):
    return {
        "tars": ["train", f"{given}/tars", "--out", f"{out}/run", *TINY_FLAGS],
        "tars/": ["encode", f"{out}/run", f"{given}/tars", "--out", f"{out}/y.npy"],
        "p.npz": ["probe", f"{out}/run", "--patches", f"{given}/p.npz"],
        "rows.npy": [
            *("kmeans", f"{given}/rows.npy", "--k", "6", "--objective", "euclidean"),
            *("--out", f"{out}/fit"),
        ],
        "./rows.npy": ["assign", f"{out}/fit", f"{given}/rows.npy", "--out", f"{out}/labels"],
    }


def test_every_command_agrees_with_one_process_and_each_host_reads_its_share(cluster):
    home = cluster.home
    for name, command in commands("s3://lab", "s3://lab/three").items():
        before = np.array(cluster.served())
        for process in cluster.job(3, *JFEAT, *command, **QUICKLY):
            finish(process)
        files = [home / "given" / name, *(home / "given" / name).glob("*")]
        shares = (cluster.served() - before) / sum(f.stat().st_size for f in files if f.is_file())
        print(command[0], "read", shares.round(3))
        assert ((shares > 0.3) & (shares < 0.45)).all()
    assert not list(home.glob("hosts/*/disk/s3*"))
    cluster.client("s3.get('lab/three/', 'three', recursive=True)")
    three, one = home / "three", home / "one"
    train, encode, probe, fit, _ = commands(home / "given", one).values()
    finish(support.start(*JFEAT, *train))
    assert np.allclose(objectives(three / "run")[:3], objectives(one / "run")[:3], rtol=1e-3)
    data = [json.loads((own / "run/config.json").read_text())["data"] for own in (one, three)]
    assert data[0]["checksum"] == data[1]["checksum"]

    shutil.copy(three / "run/model.safetensors", one / "run")
    for command in (encode, probe, fit):
        finish(support.start(*JFEAT, *command))
    np.testing.assert_allclose(np.load(three / "y.npy"), np.load(one / "y.npy"), atol=1e-3)
    scores = [comparison.probe_scores(own / "run", "p") for own in (one, three)]
    np.testing.assert_allclose(*scores, atol=1e-3)
    centroids, x = np.load(three / "fit/centroids.npy"), np.load(home / "given/rows.npy")
    np.testing.assert_allclose(centroids, np.load(one / "fit/centroids.npy"), atol=1e-3)
    for name in ("fit", "labels"):
        expected = reference.scores(centroids, x, "euclidean").argmax(1)
        np.testing.assert_array_equal(np.load(three / name / "labels.npy"), expected)


# `jfeat`, which pauses between two files of its third checkpoint.
PAUSING = """
import pathlib, time
from jfeat import cli, storage
write, seen = storage.write, []
def pausing(path, data):
    write(path, data)
    if (name := str(path).partition("checkpoints/")[2][:12]) not in ("", "latest.json", *seen):
        seen.append(name)
        if len(seen) == 3:
            pathlib.Path("paused").touch()
            time.sleep(2)
storage.write = pausing
cli.main()
"""


@pytest.mark.parametrize("fault", ["host", "link", "store"])
def test_after_a_fault_amid_a_checkpoint_all_exit_and_fewer_hosts_finish(cluster, fault):
    train = "train", "s3://lab/tars", "--out", f"s3://lab/{fault}", *TINY_FLAGS
    job = cluster.job(2, sys.executable, "-c", PAUSING, *train, **QUICKLY)
    while not (cluster.disk(0) / "paused").exists():
        assert job[0].poll() is None, job[0].communicate()[0]
        time.sleep(0.1)
    (cluster.disk(0) / "paused").unlink()
    began = time.monotonic()
    {"host": job[1].kill, "link": lambda: cluster.link(0, "down"), "store": cluster.store.kill}[
        fault
    ]()
    outputs = [finish(process, None, timeout=EXIT_SECONDS) for process in job]
    print(f"all had exited after {time.monotonic() - began:.0f} s", *(o[-400:] for o in outputs))
    assert time.monotonic() - began < EXIT_SECONDS
    cluster.link(0, "up")
    if fault == "store":
        assert "Traceback" not in outputs[0]
        cluster.start_store()
    assert "resuming after layer 1" in finish(cluster.job(1, *JFEAT, *train, **QUICKLY)[0])
    cluster.client(f"s3.get('lab/{fault}/', '{fault}-run', recursive=True)")
    assert len(objectives(cluster.home / f"{fault}-run")) == 6
    assert len(jfeat.load(cluster.home / f"{fault}-run").layers) == 2


def test_each_host_sends_its_share_of_a_large_model(cluster):
    cluster.client("s3.pipe('lab/large/.model.safetensors.0123abcd.partial', b'of a killed job')")
    before = np.array(cluster.served("rx"))
    for process in cluster.job(3, sys.executable, "-c", support.LARGE_MODEL, "s3://lab/large"):
        finish(process)
    sent = cluster.served("rx") - before
    cluster.client("s3.get('lab/large/', 'large', recursive=True)")
    (file,) = (cluster.home / "large").iterdir()
    assert np.allclose(sent / file.stat().st_size, 1 / 3, atol=0.03)
    assert file.read_bytes() == (cluster.disk(0) / "alone.safetensors").read_bytes()


def test_the_first_host_stands_in_for_one_without_keys(cluster):
    script = '[ "$JFEAT_PROCESS" = 1 ] && unset AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY; exec "$@"'
    save = sys.executable, "-c", support.LARGE_MODEL, "s3://lab/keyless"
    before = np.array(cluster.served("rx"))
    for process in cluster.job(2, "sh", "-c", script, "host", *save):
        finish(process)
    assert (cluster.served("rx") - before)[1] < 10_000
    cluster.client("s3.get('lab/keyless/model.safetensors', 'keyless')")
    expected = (cluster.disk(0) / "alone.safetensors").read_bytes()
    assert (cluster.home / "keyless").read_bytes() == expected


def test_without_a_shared_disk_the_first_host_writes_all_of_a_model(cluster):
    for process in cluster.job(3, sys.executable, "-c", support.LARGE_MODEL, "own"):
        finish(process)
    files = [cluster.disk(0) / name for name in ("own/model.safetensors", "alone.safetensors")]
    assert files[0].read_bytes() == files[1].read_bytes()
    assert not (cluster.disk(1) / "own").exists()


LATE = """
import os, time, jax, jfeat, numpy as np
jfeat.start_hosts()
mesh = jfeat.make_mesh("2x2")
time.sleep(70 * jax.process_index())
total = jax.shard_map(lambda: jax.lax.psum(jax.lax.axis_index("data"), "data"), mesh=mesh,
    in_specs=(), out_specs=jax.P())
assert jax.jit(total)() == 1
"""


def test_hosts_wait_for_one_that_is_late(cluster):
    for process in cluster.job(2, sys.executable, "-c", LATE, JAX_NUM_CPU_DEVICES=2, **QUICKLY):
        finish(process)


def test_hosts_with_unequal_devices_are_refused(cluster):
    script = 'JAX_NUM_CPU_DEVICES=$((JFEAT_PROCESS + 1)) exec "$@"'
    for process in cluster.job(2, "sh", "-c", script, "host", *JFEAT, "plan"):
        assert re.search(r"the hosts have 1, 2 devices", finish(process, 2))
