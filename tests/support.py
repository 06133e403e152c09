"""Inputs and processes for the tests."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image, ImageDraw

import jfeat
from jfeat.grouping import Groups
from jfeat.network import Field, make_layer
from jfeat.runs.folder import Run
from jfeat.whitening import Whitener

ROOT = Path(__file__).parents[1]
KEY = jax.random.key(0)
OBJECTIVES = ["gain-shape", "spherical", "euclidean"]
JFEAT = [sys.executable, "-m", "jfeat"]

_LAYERS = (
    {
        "size": 8,
        "stride": 8,
        "components": 32,
        "crops": 256,
        "cells": 48,
        "groups": 6,
        "iterations": 3,
        "tau_quantile": 0.9,
    },
    {"crops": 1024, "components": 24, "cells": 20, "groups": 4, "iterations": 3},
)
TINY = jfeat.Config().with_layer(0, **_LAYERS[0]).with_layer(1, **_LAYERS[1])
TINY_FLAGS = [
    f"--layers.{i}.{name.replace('_', '-')}={value}"
    for i, layer in enumerate(_LAYERS)
    for name, value in layer.items()
]

four_devices = pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")


def train(sources, config=TINY, **options):
    return jfeat.train(sources, config, **{"mesh": "1x1", "progress": False} | options)


class CrashError(Exception):
    pass


def crash_after(monkeypatch, checkpoints):
    save, left = Run.save, iter(range(checkpoints - 1))

    def save_then_crash(*arguments):
        save(*arguments)
        if next(left, None) is None:
            monkeypatch.setattr(Run, "save", save)
            raise CrashError

    monkeypatch.setattr(Run, "save", save_then_crash)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def drawn(crop, channels, *layers, filters=7):
    """A network of random layers, each given as (size, stride, activation, groups)."""
    network, rng = jfeat.Network(crop=crop, channels=channels), np.random.default_rng(0)
    for size, stride, activation, count in layers:
        d, field = size**2 * channels, Field(size, stride, 0.1, 0.5 if network.layers else 1.0)
        m = min(d, 20)
        whitener = Whitener(normal(d) / 9, normal(d, m) / d**0.5, normal(m, d))
        parts, how = (field, whitener, normal(filters, m, seed=1) / m**0.5), {"threshold": 0.2}
        layer = make_layer(*parts, activation=activation, **how)
        channels = count or layer.cells
        if count:
            members = np.stack([rng.permutation(layer.cells)[:3] for _ in range(count)])
            members[1::2, 2] = -1
            groups = Groups(members.astype(np.int32), np.zeros(count, bool), layer.cells)
            layer = make_layer(*parts, groups, activation=activation, **how)
        network = network.stack(layer)
    return network


def scene(seed, width, height):
    """Random discs and bars."""
    rng = np.random.default_rng(seed)
    image = Image.new("L", (width, height), int(rng.integers(256)))
    draw = ImageDraw.Draw(image)
    for _ in range(30):
        x, y, size = rng.uniform(-8, width), rng.uniform(-8, height), rng.uniform(4, 30, 2)
        (draw.ellipse if rng.random() < 0.5 else draw.rectangle)(
            (x, y, x + size[0], y + size[1]), int(rng.integers(256))
        )
    return image


def scenes(count, side=32):
    return np.stack([scene(1000 + i, side, side) for i in range(count)])


def write_scenes(folder, count):
    folder.mkdir(parents=True, exist_ok=True)
    for i in range(count):
        scene(i, 40 + 7 * i % 110, 40 + 13 * i % 90).save(folder / f"{i:03}.png")
    return folder


def rings(count, side=64):
    """A class to probe for."""
    images = []
    for i in range(count):
        image = scene(2000 + i, side, side)
        box = (side * 0.25, side * 0.25, side * 0.75, side * 0.75)
        ImageDraw.Draw(image).ellipse(box, fill=255, outline=0, width=side // 16)
        images.append(np.asarray(image))
    return np.stack(images)


def write_patches(path):
    images = np.concatenate([rings(40, 32), scenes(160)])
    np.savez(path, images=images, labels=np.arange(200) < 40, split=np.arange(200) % 2)
    return path


# All processes save a model of 27 MB in a folder, and print how many bytes they wrote.
LARGE_MODEL = """
import sys, jax, jfeat, numpy as np, psutil
from jfeat import network, whitening
from jfeat.runs import model_file
jfeat.start_hosts()
eye, filters = np.eye(64, dtype="f"), np.random.default_rng(0).random((105_001, 64), "f")
parts = network.Field(8, 8, 1.0), whitening.Whitener(eye[0], eye, eye), filters
net = jfeat.Network().stack(network.make_layer(*parts, activation="abs"))
before = psutil.Process().io_counters().write_chars
model_file.save_together(net, sys.argv[1])
sys.stdout.write(f"wrote {psutil.Process().io_counters().write_chars - before} ")
if jax.process_index() == 0:
    jfeat.save(net, "alone.safetensors")
"""


def start(*command, **env):
    """A child process on the CPU, so that several can run at once."""
    # They compile for longer than they run.
    env = {"XLA_FLAGS": "--xla_backend_optimization_level=0"} | env
    env = os.environ | {"JAX_PLATFORMS": "cpu", **{name: str(value) for name, value in env.items()}}
    return subprocess.Popen(
        list(map(str, command)),
        env=env,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )


def finish(process, status=0, timeout=400):
    """A child's output. `status` may be None for any failure."""
    try:
        output, _ = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == status if status is not None else process.returncode != 0, output[
        -4000:
    ]
    return output


def metrics(run, stage=None):
    lines = [json.loads(line) for line in (Path(run) / "metrics.jsonl").read_text().splitlines()]
    return [line for line in lines if stage in (None, line["stage"])]


def objectives(run):
    return [line["objective"] for line in metrics(run, "kmeans")]


def assert_same(a, b):
    assert jax.tree.structure(a) == jax.tree.structure(b)
    jax.tree.map(np.testing.assert_array_equal, a, b)


def on_mesh(f, shape, inputs, outputs):
    """`f` under `shard_map`, with its axis names; on "1x1", just compiled."""
    if shape == "1x1":
        return jax.jit(functools.partial(f, data_axis=None, model_axis=None))
    f = functools.partial(f, data_axis="data", model_axis="model")
    return jax.jit(
        jax.shard_map(f, mesh=jfeat.make_mesh(shape), in_specs=inputs, out_specs=outputs)
    )


each_mesh = pytest.mark.parametrize("mesh", ["1x1", pytest.param("2x2", marks=four_devices)])
each_objective = pytest.mark.parametrize("objective", OBJECTIVES)
