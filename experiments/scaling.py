"""Strong and weak scaling of a K-means iteration over mesh shapes, n, k and d.

    python experiments/scaling.py --out DIR [--meshes 1x1 2x1 1x2] [--n ...] [--k ...] [--d ...]
    python launch/local.py -n 2 --pin -- python experiments/scaling.py --out DIR

Strong scaling keeps the problem; weak scaling multiplies n by the data axis and k by the model
axis. Each run adds to DIR/scaling.jsonl and draws DIR/scaling.png from all that is there.
"""

import itertools
import json
import time
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import tyro

import jfeat
from jfeat import storage
from jfeat.clustering.passes import Learner, Passes
from jfeat.data.rows import DeviceRows
from jfeat.parallel import hosts
from jfeat.parallel.mesh import shard_rows
from jfeat.program import program
from jfeat.report import pictures, plots

from benchmarks.race.rows import matrix_rates

Mode = Literal["strong", "weak"]


def measure(shape: str, mode: Mode, n: int, k: int, d: int, iterations: int) -> dict[str, Any]:
    mesh = jfeat.make_mesh(shape)
    data, model = mesh.devices.shape
    rows, cells = (n * data, k * model) if mode == "weak" else (n // data * data, k)

    def draw(seed: int, count: int) -> Any:
        return (np.random.default_rng(seed).random((count, d), np.float32) - 0.5).astype(
            jnp.bfloat16
        )

    x = DeviceRows(mesh, shard_rows(mesh, lambda shard: draw(shard + 1, rows // data)))
    start = jfeat.kmeans.objectives.canonical(draw(0, cells), "gain-shape")
    how = Learner("gain-shape", precision="int8")  # every iteration does the same work
    clock = [time.perf_counter()]
    passes = Passes(jax.random.key(0), x, start, how, iterations + 1)
    for _ in passes.run(range(iterations + 1), lambda *_: None):
        passes.centroids.block_until_ready()
        clock.append(time.perf_counter())
    first, seconds = clock[1] - clock[0], float(np.median(np.diff(clock[1:])))
    return {
        **{"mode": mode, "mesh": shape, "devices": mesh.size, "n": n, "k": k, "d": d},
        **{
            "seconds": seconds,
            "compile_seconds": max(first - seconds, 0),
            "rate": 2 * rows * cells * d / seconds,
        },
    }


def draw_plots(lines: list[dict[str, Any]]) -> Any:
    figure, (axes,) = plots.panels(1, 3, 3.4, 3.2)
    shapes = list(
        dict.fromkeys(line["mesh"] for line in sorted(lines, key=lambda line: line["devices"]))
    )
    series: dict[str, dict[int, Any]] = {}
    for line in lines:
        series.setdefault("{mode}, n = {n:,}, k = {k:,}, d = {d:,}".format(**line), {})[
            shapes.index(line["mesh"])
        ] = line
    for label, points in series.items():
        at = sorted(points)
        rate, devices, peak = (
            np.array([points[i][name] for i in at]) for name in ("rate", "devices", "matrix_rate")
        )
        for one, values in zip(
            axes,
            (rate / 1e12, rate / devices / (rate[0] / devices[0]), rate / devices / peak),
            strict=True,
        ):
            one.plot(at, values, marker="o", label=label)
    for one, title in zip(
        axes, ("throughput (TOP/s)", "efficiency", "share of the matrix rate"), strict=True
    ):
        one.set(title=title, xlabel="mesh", ylim=(0, None))
        one.set_xticks(range(len(shapes)), shapes)
    figure.legend(
        *axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False
    )
    return figure


def main(
    out: str,
    meshes: tuple[str, ...] = (),
    modes: tuple[Mode, ...] = ("strong", "weak"),
    n: tuple[int, ...] = (65_536,),
    k: tuple[int, ...] = (4096,),
    d: tuple[int, ...] = (2048,),
    iterations: int = 3,
) -> None:
    count = jax.device_count()
    sizes = (
        [count] if jax.process_count() > 1 else [s for s in range(1, count + 1) if count % s == 0]
    )
    meshes = meshes or tuple(f"{s // m}x{m}" for s in sizes for m in range(1, s + 1) if s % m == 0)
    path = storage.locate(out) / "scaling.jsonl"
    lines = [
        json.loads(line)
        for line in hosts.on_first(lambda: path.read_text() if path.exists() else "").splitlines()
    ]
    setting = {
        "device": jax.local_devices()[0].device_kind,
        "processes": jax.process_count(),
        "jax": jax.__version__,
    }
    setting["matrix_rate"] = matrix_rates()["int8"]  # of one device
    for point in itertools.product(meshes, modes, n, k, d):
        lines.append(measure(*point, iterations) | setting)
        hosts.on_first(
            lambda: storage.write(path, "".join(json.dumps(line) + "\n" for line in lines))
        )
        hosts.on_first(lambda: print(lines[-1], flush=True))
    pictures.save(draw_plots(lines), f"{out}/scaling.png")


if __name__ == "__main__":
    with program():
        tyro.cli(main)
