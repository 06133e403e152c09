"""Race jfeat's K-means against its peers.

    python experiments/benchmarks/kmeans.py cpu   [TAR...] [--out FILE.json]
    python experiments/benchmarks/kmeans.py files NPY...   [--out FILE.json]
    python experiments/benchmarks/kmeans.py assign NPY...  [--out FILE.json]
    python experiments/benchmarks/kmeans.py sweep          [--out FILE.json]
    python experiments/benchmarks/kmeans.py gpu   [TAR...] [--out FILE.json]

With no TAR, rows come from a seed. docs/benchmarks.md has the method, hardware and results.
"""

import argparse
import importlib.metadata
import json
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np

from race import contenders, cpu, gpu, rows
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
        Shape("blobs", 5_000_000, 12, 200, "euclidean"),
        Shape("blobs", 2_000_000, 48, 600, "spherical"),
        Shape("blobs", 400_000, 768, 500, "spherical"),
        Shape("blobs", 150_000, 3072, 1200, "euclidean"),
        Shape("tight blobs", 300_000, 512, 1000, "euclidean"),
        Shape("tight blobs", 600_000, 200, 2500, "spherical"),
        *(Shape(kind, 150_000, 384, 2000, "euclidean") for kind in rows.SEEDED[2:]),
    ],
}
PACKAGES = (
    "jax faiss-cpu superkmeans scikit-learn torch triton flashlib flash-kmeans fastkmeans".split()
)


def shapes_of(suite: str, files: list[str]) -> list[Shape]:
    if suite in SHAPES:
        real = files or suite == "sweep"
        return [shape if real else shape._replace(kind="blobs") for shape in SHAPES[suite]]
    sizes = {file: np.load(file, mmap_mode="r").shape for file in files}
    if suite == "files":
        return [Shape(file, n, d, k) for k in (4000, 250) for file, (n, d) in sizes.items()]
    return [Shape(file, min(n, 200_000), d, 4000, iterations=1) for file, (n, d) in sizes.items()]


def show(shape: Shape, results: dict[str, Any]) -> None:
    peers = [
        min(found["seconds"], found.get("seconds_again", np.inf))
        for name, found in results.items()
        if "score" in found and not name.startswith("jfeat")
    ]
    print(f"\n{shape}, {shape.iterations} iterations")
    for name, found in results.items():
        if "score" not in found:
            print(f"  {name:<24}{found.get('error') or 'over ' + str(found.get('over')) + ' s'}")
            continue
        memory = f"  {found['peak_gb']} GB" if "peak_gb" in found else ""
        again = f" ({found['seconds_again']:.2f} s again)" if "seconds_again" in found else ""
        if again and peers and name.startswith("jfeat"):
            again = again.replace(")", f", {min(peers) / found['seconds_again']:.2f}x)")
        ratio = (
            f"  {min(peers) / found['seconds']:.2f}x the fastest peer"
            if peers and name.startswith("jfeat")
            else ""
        )
        print(
            f"  {name:<24}{found['seconds']:8.3f} s  score {found['score']:.6g}  "
            f"{shape.operations / found['seconds'] / 1e12:.3f} TOP/s{memory}{ratio}{again}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("suite", choices=[*SHAPES, "files", "assign"])
    parser.add_argument("corpus", nargs="*")
    parser.add_argument("--out", type=Path, default=Path("benchmark.json"))
    parser.add_argument("--only", nargs="+", help="contenders, by name")
    parser.add_argument("--shapes", nargs="+", type=int, help="places in the suite, from 0")
    parser.add_argument("--shrink", type=int, default=1, help="divide n and k by this")
    parser.add_argument("--limit", type=float, help="seconds for one fit: 150, or 75 on a GPU")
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

    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ.pop("OPENBLAS_L2_SIZE", None)
    # The OpenBLAS inside faiss takes newer processors for old ones, and is then 5 times slower.
    if blas := args.blas or (
        "SkylakeX" if "X86_V4" in str(np.show_config("dicts")["SIMD Extensions"]["found"]) else None
    ):
        os.environ["OPENBLAS_CORETYPE"] = blas
    shapes = shapes_of(args.suite, args.corpus)
    shapes = [shapes[i] for i in args.shapes or range(len(shapes))]
    shapes = [s._replace(n=s.n // args.shrink, k=max(s.k // args.shrink, 2)) for s in shapes]
    installed = {d.name.replace("_", "-"): d.version for d in importlib.metadata.distributions()}
    report: dict[str, Any] = {
        "versions": {name: installed[name] for name in PACKAGES if name in installed},
        "races": [],
    }
    if args.suite == "gpu":
        names = args.only or list(contenders.GPU)
        found = isolated(
            gpu.races, shapes, args.corpus, names, not args.only, limit=args.limit or 75
        )
        report |= {key: value for key, value in found.items() if isinstance(key, str)}
        races = ({n: found[s, n] for n in names if (s, n) in found} for s in shapes)
    else:
        names = args.only or list(contenders.ASSIGN if args.suite == "assign" else contenders.CPU)
        report |= isolated(rows.survey, limit=600)
        races = (cpu.race(s, args.corpus, names, args.limit or 150, args.patience) for s in shapes)
    print(report, flush=True)
    for shape, results in zip(shapes, races, strict=True):
        show(shape, results)
        report["races"].append({**shape._asdict(), "results": results})
        args.out.write_text(json.dumps(report, indent=2) + "\n")
    if "error" in report or "over" in report:
        sys.exit(f"the race stopped early: {report.get('error') or 'a step took too long'}")
    if not report.get("checks", {"passed": True})["passed"]:
        sys.exit("the correctness checks failed")


if __name__ == "__main__":
    main()
