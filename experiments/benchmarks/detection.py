"""Race `jfeat detect` against OpenCV's Haar cascades. docs/benchmarks.md has the results.

    pip install 'opencv-python-headless<5'
    python experiments/benchmarks/detection.py RUN IMAGES --truth FILE.json [--probe NAME]

FILE.json maps each image's name to its faces' boxes [x, y, width, height]. Each contender is a
whole command in a fresh process, which reads the images and writes its boxes.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

OVERLAP = 0.3  # the intersection over union that makes a hit

HAAR = """
import json, pathlib, sys, cv2
kind, images, out = sys.argv[1:]
cascade = cv2.CascadeClassifier(f"{cv2.data.haarcascades}haarcascade_frontalface_{kind}.xml")
found = {}
for path in map(str, pathlib.Path(images).iterdir()):
    boxes, votes = cascade.detectMultiScale2(cv2.imread(path, 0), 1.1, 1, minSize=(24, 24))
    found[path] = [{"box": b.tolist(), "score": int(n)} for b, n in zip(boxes, votes)]
pathlib.Path(out).write_text(json.dumps(found))
"""


def average_precision(found: dict[str, Any], truth: dict[str, Any]) -> float:
    """Each face can be found once."""
    faces = {name: np.reshape(boxes, (-1, 4)) for name, boxes in truth.items()}
    hits = [
        (hit["score"], Path(name).name, hit["box"]) for name in sorted(found) for hit in found[name]
    ]
    right = np.zeros(len(hits))
    for rank, (_, name, box) in enumerate(sorted(hits, key=lambda hit: -hit[0])):
        box, own = np.array(box), faces[name]
        ends = np.minimum(own[:, :2] + own[:, 2:], box[:2] + box[2:])
        shared = (ends - np.maximum(own[:, :2], box[:2])).clip(0).prod(axis=1)
        overlaps = shared / (own[:, 2:].prod(axis=1) + box[2:].prod() - shared)
        if overlaps.max(initial=0) >= OVERLAP:
            right[rank], faces[name] = 1, np.delete(own, overlaps.argmax(), axis=0)
    precisions = right.cumsum() / np.arange(1, len(hits) + 1)
    return right @ precisions / sum(map(len, truth.values()))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("run")
    parser.add_argument("images")
    parser.add_argument("--truth", type=Path, required=True)
    parser.add_argument("--probe", default="faces")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    truth = json.loads(args.truth.read_text())
    commands = {
        "jfeat": ["-m", "jfeat", "detect", args.run, args.images, "--probe", args.probe, "--out"],
        **{f"Haar {kind}": ["-c", HAAR, kind, args.images] for kind in ("default", "alt2")},
    }
    for name, command in [*commands.items()] * args.rounds:
        with tempfile.TemporaryDirectory() as folder:
            out, began = Path(folder) / "boxes.json", time.perf_counter()
            subprocess.run([sys.executable, *command, out], check=True, stdout=subprocess.DEVNULL)
            seconds = time.perf_counter() - began
            score = average_precision(json.loads(out.read_text()), truth)
        print(f"{name:<14}{seconds:7.2f} s  AP {score:.4f}", flush=True)


if __name__ == "__main__":
    main()
