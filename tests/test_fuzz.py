"""Damaged files give a result or an `InputError`, soon, and within a cap on memory.

FUZZ_SECONDS (for each reader) and FUZZ_SEED ask for more.
"""

import gzip
import io
import json
import os
import re
import resource
import shutil
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy

import jfeat
from jfeat import config_file
from jfeat.data.matrices import ArrayFile
from jfeat.data.rows import rows_of
from jfeat.report import probe_set
from jfeat.runs import model_file
from jfeat.runs.folder import Run
from jfeat.runs.settings import layer_sizes
from jfeat.studies import sweep

from gathered import npy, npz, pictures, pngs, seen, tarred, tiff, zipped
from support import ROOT, finish, start

RELEASED = ROOT / "tests" / "runs" / "released"
IMAGES = pictures(3, shape=(16, 16))
ODD = [None, True, -1, 0, 3, 2**31, 10**30, 0.5, float("nan"), "", "a", [], [1], {}, {"a": 1}]


def bytes_changed(data, rng):
    data = bytearray(data)
    for _ in range(rng.integers(1, 4)):
        at = int(rng.integers(min(len(data), rng.choice([160, 1024, 10**9])) + 1))
        at, size = rng.choice([at, len(data) - at]), int(rng.choice([1, 1, 2, 4, 8, 512]))
        new = [rng.bytes(size), bytes(size), b"\xff" * size, b"9" * size, b"", data[at : at + 99]]
        data[at : len(data) if rng.random() < 0.05 else at + size] = new[rng.integers(len(new))]
    return bytes(data)


def value_changed(value, rng):
    if not isinstance(value, dict | list) or not value or rng.random() < 0.1:
        return ODD[rng.integers(len(ODD))]
    value, keys = value.copy(), list(value) if isinstance(value, dict) else range(len(value))
    key = keys[rng.integers(len(keys))]
    value[key] = value_changed(value[key], rng)
    if rng.random() < 0.1:
        del value[key]
    return value


def archives(folder, rng):
    members = pngs(IMAGES) | {"é" * 70 + ".npy": npy(IMAGES), "link": (b"2", "00.png")}
    plain = [
        tarred(members),
        zipped(
            pngs(IMAGES), rng.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_LZMA])
        ),
        npz(a=IMAGES),
        tiff(np.uint16(IMAGES), photometric="minisblack", compression="zlib"),
        tarred(members, "gz"),
    ]
    wrap = [bytes, gzip.compress, lambda a: zipped({"a": a}), lambda a: tarred({"a": a, "b": a})]
    (folder / "a.tar").write_bytes(
        wrap[rng.integers(4)](bytes_changed(plain[rng.integers(5)], rng))
    )
    seen(folder / "a.tar")


def arrays(folder, rng):
    (path := folder / "a.npy").write_bytes(bytes_changed(npy(np.float32(IMAGES[[0] * 5])), rng))
    (folder / "p.npz").write_bytes(
        bytes_changed(npz(images=IMAGES[[0] * 4], labels=[0, 0, 1, 1], split=[0, 1, 0, 1]), rng)
    )
    readers = [
        seen,
        lambda path: ArrayFile(path).open(),
        lambda _: probe_set.load(folder / "p.npz"),
    ]
    readers[rng.integers(3)](path)


def configs(folder, rng):
    data = (RELEASED / "unfinished" / "config.json").read_bytes()
    changed = json.dumps(value_changed(json.loads(data), rng)).encode()
    (folder / "config.json").write_bytes(
        changed if rng.random() < 0.8 else bytes_changed(data, rng)
    )
    layer_sizes(Run(folder).config())
    Run(folder).check(Run(folder).config(), None)


def checkpoints(folder, rng):
    run = shutil.copytree(RELEASED / "unfinished", folder / "run", dirs_exist_ok=True)
    files = sorted(path for path in (run / "checkpoints").rglob("*") if path.is_file())
    if rng.random() < 0.5:
        (path := files[rng.integers(len(files))]).write_bytes(bytes_changed(path.read_bytes(), rng))
    else:
        path = run / "checkpoints" / "latest.json"
        path.write_text(json.dumps(value_changed(json.loads(path.read_text()), rng)))
    Run(run).restore()


def models(folder, rng):
    data = (RELEASED / "model.safetensors").read_bytes()
    arrays, about = model_file.unpack(data)
    changed = model_file.pack(arrays, value_changed(about, rng))
    (folder / model_file.NAME).write_bytes(
        changed if rng.random() < 0.5 else bytes_changed(data, rng)
    )
    if (network := jfeat.load(folder)).layers:
        jfeat.network.input_shape(network.lowest(1), network.layers[-1].field)


def rows(folder, rng):
    x, table = np.float32(IMAGES[0]), io.BytesIO()
    pq.write_table(pa.table({"x": list(x)}), table)
    forms = [npz(x=x), safetensors.numpy.save({"x": x}), table.getvalue()]
    (folder / "rows").write_bytes(bytes_changed(forms[rng.integers(3)], rng))
    rows_of(folder / "rows", None, jfeat.make_mesh()).sample(rng, 4)


def settings(folder, rng):
    about = json.loads((RELEASED / "unfinished" / "config.json").read_bytes())
    study = {"sources": ["a"], "settings": about["config"], "grid": {"layers.1.cells": [30, 40]}}
    study |= {"seeds": [0, 1], "variants": {"a": {"mirror": True}}}
    place = rng.integers(3)
    changed = value_changed([about, about["config"], study][place], rng)
    (folder / "a.json").write_text(json.dumps(changed))
    (sweep.read if place == 2 else config_file.read)(str(folder / "a.json"))


READERS = {f.__name__: f for f in (archives, arrays, configs, checkpoints, models, rows, settings)}


def fuzz(name, seconds, seed):
    began, outcomes = time.monotonic(), {"read": 0, "refused": 0}
    with tempfile.TemporaryDirectory() as folder:
        for number in range(10**9):
            if number == 20:  # libraries and threads have started
                cap = psutil.Process().memory_info().vms + 2**31
                resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
            started = time.monotonic()
            try:
                READERS[name](Path(folder), np.random.default_rng([seed, number]))
                outcomes["read"] += 1
            except jfeat.InputError as error:
                assert "\n" not in str(error), number
                outcomes["refused"] += 1
            assert time.monotonic() - started < 60, f"case {number} nearly hangs"
            if time.monotonic() - began > seconds and number > 50:
                return outcomes


@pytest.mark.slow
@pytest.mark.parametrize("reader", READERS)
def test_a_reader(reader):
    seconds, seed = int(os.environ.get("FUZZ_SECONDS", "30")), os.environ.get("FUZZ_SEED", "0")
    output = finish(start(sys.executable, __file__, reader, seconds, seed), timeout=seconds + 200)
    print(output[-200:])
    assert all(json.loads(re.search(r'^{"read.*', output, re.M)[0]).values())


if __name__ == "__main__":
    print(json.dumps(fuzz(sys.argv[1], *map(int, sys.argv[2:]))))
