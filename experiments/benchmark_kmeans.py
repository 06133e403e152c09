"""Race jfeat's K-means against its peers, each in a process of its own.

    python experiments/benchmark_kmeans.py cpu   [TAR...] [--out FILE.json]
    python experiments/benchmark_kmeans.py sweep          [--out FILE.json]
    python experiments/benchmark_kmeans.py gpu   [TAR...] [--out FILE.json]

With no TAR, rows come from a seed. docs/benchmarks.md has the method, hardware and results.
"""

import argparse
import importlib.metadata
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from race import contenders, rows
from race.processes import isolated
from race.rows import Shape

SHAPES = {
    "cpu": [
        Shape("features", 2**17, 2048, 4096),
        Shape("patches", 2**20, 64, 6400),
        Shape("pixels", 2**18, 768, 4096),
    ],
    "gpu": [
        Shape("features", 2**21, 2048, 150_000, iterations=2),
        Shape("features", 2**22, 512, 16384),
        Shape("patches", 2**24, 64, 6400),
    ],
    "sweep": [
        Shape("blobs", 1000, 10, 8, "euclidean"),
        Shape("blobs", 10_000_000, 2, 8, "euclidean"),
        Shape("blobs", 10_000_000, 3, 256, "euclidean"),
        Shape("blobs", 3_000_000, 24, 50, "spherical"),
        Shape("blobs", 1_000_000, 100, 10, "euclidean"),
        Shape("blobs", 500_000, 128, 1000, "euclidean"),
        Shape("blobs", 100_000, 384, 300, "spherical"),
        Shape("blobs", 100_000, 384, 300, "gain-shape"),
        Shape("blobs", 50_000, 4096, 100, "euclidean"),
        Shape("blobs", 20_000, 1536, 2000, "spherical"),
        Shape("blobs", 200_000, 32, 150_000, "euclidean", iterations=3),
    ],
}
PACKAGES = (
    "jax faiss-cpu superkmeans scikit-learn torch triton flashlib flash-kmeans fastkmeans".split()
)


def survey() -> Iterator[dict[str, Any]]:
    import jax

    yield {"device": jax.devices()[0].device_kind, "rates": rows.matrix_rates()}


def make_rows(shapes: dict[Path, Shape], corpus: list[str], dtype: str) -> Iterator[dict[str, Any]]:
    for path, shape in shapes.items():
        rows.write(shape, corpus, path, dtype)
    yield {}


def judge(shape: Shape, path: Path, found: dict[str, Path]) -> Iterator[dict[str, Any]]:
    yield {name: rows.judge(shape, path, file) for name, file in found.items() if file.exists()}


def contend(name: str, gpu: bool, shape: Shape, path: Path, out: Path) -> Iterator[dict[str, Any]]:
    from threadpoolctl import threadpool_info

    x = np.load(path, mmap_mode="c" if gpu or name == "jfeat command" else None)
    fit = (contenders.GPU if gpu else contenders.CPU)[name](x, shape)
    yield {
        "blas": sorted(
            {pool["architecture"] for pool in threadpool_info() if "architecture" in pool}
        )
    }
    if gpu:  # iterations are timed warm; on a CPU, compilation counts
        fit(1)
        yield {}
    seconds: list[float] = []
    while not seconds or (gpu and sum(seconds) < 1.5 and len(seconds) < 3):
        began = time.perf_counter()
        centroids = fit(shape.iterations)
        seconds.append(time.perf_counter() - began)
    peak = max(
        resource.getrusage(who).ru_maxrss
        for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    )
    yield {"seconds": float(np.median(seconds)), "peak_gb": round(peak / 1e6, 2)}
    if not gpu and name.startswith("jfeat") and seconds[0] < 8:
        began = time.perf_counter()
        fit(shape.iterations)
        yield {"seconds_again": time.perf_counter() - began}
    np.save(
        out,
        np.asarray(centroids.float().cpu() if hasattr(centroids, "cpu") else centroids, np.float32),
    )


def race(
    shape: Shape, path: Path, names: list[str], gpu: bool, limit: float, patience: float
) -> dict[str, Any]:
    results: dict[str, Any] = {}
    files = {name: path.with_name(f"centroids {name}.npy") for name in names}
    fastest = limit
    for name in names:
        ours = name.startswith("jfeat")
        # No peer has the |dot| objective, and the cosine kernels hold whole rows on the chip.
        if not ours and (shape.objective == "gain-shape" or ("cosine" in name and shape.d > 512)):
            continue
        with tempfile.TemporaryDirectory() as os.environ["JFEAT_CACHE"]:  # no compilation is cached
            allowed = limit if ours or gpu else min(limit, max(patience * fastest, 3))
            results[name] = found = isolated(
                contend, name, gpu, shape, path, files[name], limit=allowed
            )
        fastest = fastest if ours else min(fastest, found.get("seconds", limit))
    scores = isolated(judge, shape, path, files, limit=600)
    for name, found in results.items():
        files[name].unlink(missing_ok=True)
        if name in scores and "seconds" in found:
            found |= {
                "score": scores[name],
                "rate": 2 * shape.n * shape.d * shape.k * shape.iterations / found["seconds"],
            }
    return results


def show(shape: Shape, results: dict[str, Any]) -> None:
    peers = [
        found["seconds"]
        for name, found in results.items()
        if "score" in found and not name.startswith("jfeat")
    ]
    print(f"\n{shape}, {shape.iterations} iterations")
    for name, found in results.items():
        if "score" not in found:
            print(f"  {name:<24}{found.get('error') or 'over ' + str(found.get('over')) + ' s'}")
            continue
        again = f" ({found['seconds_again']:.2f} s again)" if "seconds_again" in found else ""
        ratio = (
            f"  {min(peers) / found['seconds']:.2f}x the fastest peer"
            if peers and name.startswith("jfeat")
            else ""
        )
        print(
            f"  {name:<24}{found['seconds']:8.3f} s  score {found['score']:.6g}  "
            f"{found['rate'] / 1e12:.3f} TOP/s  {found['peak_gb']} GB{ratio}{again}",
            flush=True,
        )


def check_device() -> dict[str, Any]:
    tests = Path(__file__).parents[1] / "tests"
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-n8", tests / "test_device.py"],
        capture_output=True,
        text=True,
    )
    print(run.stdout[-3000:])
    return {"passed": run.returncode == 0, "summary": run.stdout.splitlines()[-1:]}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("suite", choices=SHAPES)
    parser.add_argument("corpus", nargs="*")
    parser.add_argument("--out", type=Path, default=Path("benchmark.json"))
    parser.add_argument("--only", nargs="+", help="contenders, by name")
    parser.add_argument("--shapes", nargs="+", type=int, help="places in the suite, from 0")
    parser.add_argument("--shrink", type=int, default=1, help="divide n and k by this")
    parser.add_argument("--limit", type=float, help="seconds for one fit: 150, or 30 on a GPU")
    parser.add_argument(
        "--patience",
        type=float,
        default=1.1,
        help="stop a CPU peer at this multiple of the fastest",
    )
    parser.add_argument(
        "--blas", help="OpenBLAS's kernel; by default SkylakeX where there is AVX-512"
    )
    args = parser.parse_args()

    gpu = args.suite == "gpu"
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ.pop("OPENBLAS_L2_SIZE", None)
    # The OpenBLAS inside faiss takes newer processors for old ones, and is then 5 times slower.
    if blas := args.blas or (
        "SkylakeX" if "X86_V4" in str(np.show_config("dicts")["SIMD Extensions"]["found"]) else None
    ):
        os.environ["OPENBLAS_CORETYPE"] = blas
    shapes = [SHAPES[args.suite][i] for i in args.shapes or range(len(SHAPES[args.suite]))]
    shapes = [s._replace(n=s.n // args.shrink, k=max(s.k // args.shrink, 2)) for s in shapes]
    shapes = shapes if args.corpus else [shape._replace(kind="blobs") for shape in shapes]
    installed = {d.name.replace("_", "-"): d.version for d in importlib.metadata.distributions()}
    report: dict[str, Any] = {
        "versions": {name: installed[name] for name in PACKAGES if name in installed},
        "races": [],
    }
    report |= isolated(survey, limit=600)
    print(report, flush=True)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as beside:
        checks = beside.submit(check_device) if gpu and not args.only else None
        paths = {Path(folder) / f"rows{i}.npy": shape for i, shape in enumerate(shapes)}
        if failure := isolated(
            make_rows, paths, args.corpus, "float16" if gpu else "float32", limit=600
        ):
            sys.exit(f"could not make the rows: {failure}")
        if checks:
            report["checks"] = checks.result()
        for path, shape in paths.items():
            names = args.only or list(contenders.GPU if gpu else contenders.CPU)
            results = race(
                shape, path, names, gpu, args.limit or (30 if gpu else 150), args.patience
            )
            show(shape, results)
            report["races"].append({**shape._asdict(), "results": results})
            args.out.write_text(json.dumps(report, indent=2) + "\n")
    if not report.get("checks", {"passed": True})["passed"]:
        sys.exit("the correctness checks failed")


if __name__ == "__main__":
    main()
