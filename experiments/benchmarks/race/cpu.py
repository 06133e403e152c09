"""The race on a CPU: each library in a fresh process, compilation included."""

import os
import resource
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from . import contenders, rows
from .processes import isolated
from .rows import Shape


def _write(shape: Shape, corpus: list[str], path: Path) -> Iterator[dict[str, Any]]:
    np.save(path, rows.make(shape, corpus, "float32"))
    yield {}


def _judge(shape: Shape, path: Path, found: dict[str, Path]) -> Iterator[dict[str, Any]]:
    x = np.load(path, mmap_mode="r")

    def score(result: np.ndarray) -> float:
        if result.ndim == 2:
            return rows.judge(shape, x, result.astype(np.float32))
        chosen = contenders.start_of(x, shape.k)[result]  # these are labels
        return float(np.einsum("nd,nd->n", x, chosen).mean(dtype=np.float64))

    yield {name: score(np.load(at)) for name, at in found.items() if at.exists()}


def _contend(name: str, shape: Shape, path: Path, out: Path) -> Iterator[dict[str, Any]]:
    from threadpoolctl import threadpool_info

    x = np.load(path, mmap_mode="c" if name == "jfeat command" else None)
    fit = (contenders.CPU | contenders.ASSIGN)[name](x, shape)
    yield {"blas": sorted({pool.get("architecture", "") for pool in threadpool_info()} - {""})}
    began = time.perf_counter()
    centroids = fit(shape.iterations)
    seconds = time.perf_counter() - began
    whose = (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    peak = max(resource.getrusage(who).ru_maxrss for who in whose)
    np.save(out, np.asarray(centroids))
    yield {"seconds": seconds, "peak_gb": round(peak / 1e6, 2)}
    if name in contenders.ASSIGN or (name.startswith("jfeat") and name != "jfeat command"):
        began = time.perf_counter()
        fit(shape.iterations)
        yield {"seconds_again": time.perf_counter() - began}


def race(
    shape: Shape, corpus: list[str], names: list[str], limit: float, patience: float
) -> dict[str, Any]:
    """Each contender's findings. A peer is stopped at `patience` times the fastest peer's time."""
    results: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as folder:
        path, fastest = Path(folder) / "rows.npy", limit
        if failure := isolated(_write, shape, corpus, path, limit=600):
            raise SystemExit(f"could not make the rows: {failure}")
        files = {name: path.with_name(f"centroids {name}.npy") for name in names}
        for name in names:
            ours = name.startswith("jfeat")
            if not ours and shape.objective == "gain-shape":  # no peer has it
                continue
            os.environ["JFEAT_CACHE"] = f"{folder}/{name}"  # no compilation is cached
            allowed = limit if ours else min(limit, max(patience * fastest, 3))
            results[name] = isolated(_contend, name, shape, path, files[name], limit=allowed)
            fastest = fastest if ours else min(fastest, results[name].get("seconds", limit))
        scores = isolated(_judge, shape, path, files, limit=600)
    return {
        name: found | ({"score": scores[name]} if name in scores and "seconds" in found else {})
        for name, found in results.items()
    }
