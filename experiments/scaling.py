"""Strong and weak scaling over meshes, of one K-means step or of the whole of training.

    python experiments/scaling.py --out DIR [--meshes 1x1 2x1 1x2] [--n ...] [--k ...] [--d ...]
    python experiments/scaling.py SOURCE... --out DIR [--layers.1.cells ...]
    python launch/local.py -n 2 --pin -- python experiments/scaling.py --out DIR

With sources, it trains on them. Strong scaling keeps the problem; weak scaling multiplies the rows
by the data axis and the cells (in training, the top layer's) by the model axis. Each job adds what
DIR/scaling.jsonl lacks, and draws DIR/scaling.png from all that is there. --merge takes in the
results of other folders.
"""

import collections
import dataclasses
import functools
import itertools
import json
import time
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import tyro

import jfeat
from jfeat import storage
from jfeat.cli import Settings, Sources
from jfeat.clustering.passes import Passes
from jfeat.clustering.ways import Learner
from jfeat.data.rows import DeviceRows
from jfeat.data.sources import digest, specs_of
from jfeat.errors import reading, require
from jfeat.parallel import hosts
from jfeat.parallel.mesh import parse_shape, shard_rows
from jfeat.planning import costs
from jfeat.planning.calibration import calibrate
from jfeat.planning.ranking import shapes_of
from jfeat.program import program
from jfeat.report import pictures
from jfeat.training.trainer import layer_key

from scaling_plot import draw

Mode = Literal["strong", "weak"]
Stages = dict[str, float]  # seconds, by name
Work = tuple[Callable[[], Stages], float]  # what is timed, and its predicted seconds

rates = functools.cache(calibrate)


def step(mesh: Any, weak: bool, n: int, k: int, d: int) -> Work:
    data, model = mesh.devices.shape
    rows, cells = (n, k * model) if weak else (n // data, k)

    def random(seed: int, count: int) -> Any:
        values = np.random.default_rng(seed).random((count, d), np.float32) - 0.5
        return values.astype(jnp.bfloat16)

    x = DeviceRows(mesh, shard_rows(mesh, lambda shard: random(shard + 1, rows)))
    start = jfeat.kmeans.objectives.canonical(random(0, cells), "gain-shape")
    passes = Passes(jax.random.key(0), x, start, Learner("gain-shape", precision="int8"), 2)

    def once() -> Stages:
        began = time.perf_counter()
        list(passes.run(range(1), int))
        return {"K-means": time.perf_counter() - began}

    share, own = cells / model, rates()
    search = rows * (costs.row_seconds(own, share, d, 1.0) + own.row)
    return once, search + costs.summing(own, share, d, data, model)


def training(mesh: Any, weak: bool, sources: list[str], config: jfeat.Config) -> Work:
    data, model = mesh.devices.shape
    if weak:
        layers = [dataclasses.replace(own, crops=own.crops * data) for own in config.layers]
        config = dataclasses.replace(config, layers=tuple(layers))
        config = config.with_layer(-1, cells=config.layers[-1].cells * model)
    crops = jfeat.Crops(sources, config, mesh)

    def once() -> Stages:
        stages: Stages = collections.defaultdict(float)

        def record(figures: dict[str, Any], _: Any) -> None:
            first = figures["stage"] == "start" or figures.get("iteration") == 1
            name = "encoding and first pass" if first else figures["stage"]
            stages[f"layer {figures['layer']} {name}"] += figures["seconds"]

        network = jfeat.Network(crop=config.crop, channels=config.channels)
        for number, layer in enumerate(config.layers, 1):
            key = layer_key(config, number)
            network = network.stack(jfeat.fit_layer(key, crops, layer, network, record=record))
        return stages

    own = rates()._replace(compiling=0.0, starting=0.0, saving=0.0, disk=np.inf)
    return once, sum(stage.seconds for stage in costs.stages(config, data, model, own))


def read(folder: str) -> list[dict[str, Any]]:
    path = storage.locate(folder) / "scaling.jsonl"
    with reading(path, "move it away"):
        lines = (
            [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
        )
        require(all("stages" in line for line in lines), "it has no stages; choose a new folder")
    return lines


def add(folder: str, new: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """All the folder's lines, with these among them."""
    texts = dict.fromkeys(json.dumps(line) + "\n" for line in [*read(folder), *new])
    storage.write(storage.locate(folder) / "scaling.jsonl", "".join(texts))
    return list(map(json.loads, texts))


def main(
    sources: Sources,
    out: str,
    meshes: tuple[str, ...] = (),
    modes: tuple[Mode, ...] = ("strong", "weak"),
    n: tuple[int, ...] = (65_536,),
    k: tuple[int, ...] = (4096,),
    d: tuple[int, ...] = (2048,),
    iterations: int = 3,
    merge: tuple[str, ...] = (),
    config: Settings = jfeat.Config(),
) -> None:
    """`iterations` is how often each point is timed, after a first time that compiles it.
    With `merge`, nothing is measured."""
    require(iterations >= 1, f"iterations is {iterations}; choose 1 or more")
    count = jax.device_count()
    sizes = [count] if jax.process_count() > 1 else [model for _, model in shapes_of(count)]
    shapes = list(map(parse_shape, meshes)) or [s for size in sizes for s in shapes_of(size)]
    problems = {
        f"n = {a:,}, k = {b:,}, d = {c:,}": (step, {"n": a, "k": b, "d": c})
        for a, b, c in itertools.product(n, k, d)
    }
    if sources:
        name = f"training {digest([repr(config), *specs_of(sources)])[:6]}"
        problems = {name: (functools.partial(training, sources=sources, config=config), {})}
    lines = hosts.on_first(lambda: add(out, [line for other in merge for line in read(other)]))
    for (data, model), mode, problem in itertools.product(() if merge else shapes, modes, problems):
        point = {"problem": problem, "mode": mode, "mesh": f"{data}x{model}"}
        point["device"] = jax.local_devices()[0].device_kind
        if (left := iterations - sum(point.items() <= line.items() for line in lines)) <= 0:
            continue
        make, sizing = problems[problem]
        once, predicted = make(jfeat.make_mesh((data, model)), mode == "weak", **sizing)
        setting = {"devices": data * model, "processes": jax.process_count(), **sizing}
        setting |= {"jax": jax.__version__, "matrix_rate": rates().int8, "predicted": predicted}
        first = sum(once().values())
        for _ in range(left):
            stages = once()
            seconds = sum(stages.values())
            times = {
                "seconds": seconds,
                "compile_seconds": max(first - seconds, 0),
                "stages": stages,
            }
            lines = hosts.on_first(functools.partial(add, out, [point | setting | times]))
        if hosts.is_first():
            print(lines[-1], flush=True)
    require(lines, "there are no results to draw; give --merge folders that hold some")
    pictures.save(draw(lines), f"{out}/scaling.png")


if __name__ == "__main__":
    with program():
        tyro.cli(main, description=__doc__)
