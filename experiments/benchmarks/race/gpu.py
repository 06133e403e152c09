"""The race on a GPU: one process, in which every library gets the very same rows in its memory."""

import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from . import contenders, rows
from .rows import Shape


def _contend(name: str, x: Any, shape: Shape) -> dict[str, Any]:
    fit = contenders.GPU[name](x, shape)
    fit(1)  # iterations are timed warm
    seconds: list[float] = []
    while len(seconds) < 5 and sum(seconds) < 2:
        began = time.perf_counter()
        centroids = fit(shape.iterations)
        seconds.append(time.perf_counter() - began)
    centroids = centroids.float().cpu().numpy() if hasattr(centroids, "cpu") else centroids
    return {"seconds": float(np.median(seconds)), "score": rows.judge(shape, x, centroids)}


def races(shapes: list[Shape], corpus: list[str], names: list[str], check: bool) -> Iterator[Any]:
    """Findings as they come: the checks', then one for each name and shape."""
    tests = Path(__file__).parents[2] / "tests" / "test_device.py"
    command = [sys.executable, "-m", "pytest", "-q", "-n6", "--tb=short", str(tests)]
    checks = subprocess.Popen(command, stdout=subprocess.PIPE, text=True) if check else None
    made = [rows.make(shape, corpus, "float16") for shape in shapes]
    report = {}
    if checks:
        output = checks.communicate()[0]
        print(output[-3000:], flush=True)
        report["checks"] = {"passed": checks.returncode == 0, "summary": output.splitlines()[-1:]}
    yield report | next(rows.survey())
    for name in names:
        for shape, x in zip(shapes, made, strict=True):
            if "cosine" in name and shape.d > 512:  # those kernels hold whole rows on the chip
                continue
            try:
                yield {(shape, name): _contend(name, x, shape)}
            except Exception as error:  # a peer that fails is a result
                yield {(shape, name): {"error": f"{type(error).__name__}: {error}"[:200]}}
            if torch := sys.modules.get("torch"):
                torch.cuda.empty_cache()
