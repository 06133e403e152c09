"""`jfeat plan` against `jfeat train`, on two hosts of the test cluster with a core each.

    PYTHONPATH=launch python experiments/benchmarks/planner.py TAR [--megabits 1000 60]

docs/benchmarks.md has the results. It needs root and iproute2.
"""

import argparse
import itertools
import json
import os
import re
import sys
import tempfile
import time
import uuid
from pathlib import Path
from typing import Any

from cluster import Cluster

LAYERS = {  # many rows for few cells, and the reverse
    "long": "size = 10\nstride = 5\ncrops = 10000\ncells = 1200\ngroups = 32\niterations = 6",
    "wide": "size = 18\nstride = 14\ncomponents = 288\ncrops = 8000\ncells = 14000\ngroups = 48\n"
    'seeds = 192\niterations = 9\ninit = "rows"',
}
MESHES = ("2x1", "1x2")


def run(cluster: Cluster, *arguments: Any) -> tuple[str, float]:
    """Host 0's output and the hosts' peak memory in GB, from an empty cache."""
    cores, command = sorted(os.sched_getaffinity(0)), [sys.executable, "-m", "jfeat", *arguments]
    job = cluster.job(2, *command, cores=cores, JFEAT_CACHE=uuid.uuid4().hex)
    ends = [os.wait4(process.pid, 0) for process in job]
    output = job[0].communicate()[0]
    if any(status for _, status, _ in ends):
        sys.exit(output)
    return output, max(usage.ru_maxrss for _, _, usage in ends) * 1024 / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tar", type=Path)
    parser.add_argument("--megabits", type=int, nargs="+", default=[1000, 60])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as home, Cluster(Path(home), 2) as cluster:
        cluster.build()
        print("| Link, Mbit/s | Config | Mesh | Seconds: predicted, measured | Peak GB |")
        for megabits, name in itertools.product(args.megabits, LAYERS):
            cluster.limit(megabits)
            (file := Path(home) / f"{name}.toml").write_text(f"[[layers]]\n{LAYERS[name]}")
            runs = {}
            for mesh in MESHES:
                out = f"{megabits}-{name}-{mesh}"
                options = "--config", file, "--mesh", mesh, "--out", out
                began = time.perf_counter()
                peak = run(cluster, "train", args.tar.absolute(), *options)[1]
                runs[mesh] = time.perf_counter() - began, peak
                text = (cluster.disk(0) / out / "metrics.jsonl").read_text()
                lines = list(map(json.loads, text.splitlines()))
                print([(own["stage"], own["seconds"]) for own in lines], file=sys.stderr)
            plan = run(cluster, "plan", "--config", file, "--images", lines[0]["images"])[0]
            print(plan, file=sys.stderr)
            for mesh, memory, seconds in re.findall(r"^(\dx\d) +\S+ +(\S+) +(\S+)", plan, re.M):
                measured = f"{seconds}, {runs[mesh][0]:.1f} | {memory}, {runs[mesh][1]:.2f}"
                print(f"| {megabits} | {name} | {mesh} | {measured} |", flush=True)


if __name__ == "__main__":
    main()
