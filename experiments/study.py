"""What the studies share: many small runs, each probed and kept as a line."""

import json
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jfeat
from jfeat import storage
from jfeat.data.sources import digest
from jfeat.errors import require
from jfeat.parallel import hosts
from jfeat.report import probe, probe_set


def add_layer(
    crops: jfeat.Crops, config: jfeat.Config, below: jfeat.Network | None = None
) -> jfeat.Network:
    """`below` with the config's next layer, just as `jfeat.train` would learn it."""
    below = below or jfeat.Network(crop=config.crop, channels=config.channels)
    key = jax.random.fold_in(jax.random.key(config.seed), len(below.layers) + 1)
    return below.stack(jfeat.fit_layer(key, crops, config.layers[len(below.layers)], below))


class Study:
    """Results in OUT/results.jsonl. Running again skips what is there."""

    def __init__(self, out: str, patches: str, settings: object) -> None:
        self.path, self.patches = storage.locate(out) / "results.jsonl", probe_set.load(patches)
        self.settings = digest([repr(settings)])
        text = hosts.on_first(lambda: self.path.read_text() if self.path.exists() else "")
        self.lines = [json.loads(line) for line in text.splitlines()]
        same = all(line["settings"] == self.settings for line in self.lines)
        require(same, f"{out} holds a study with other settings or sources; choose a new --out")

    def measure(self, make: Callable[[], jfeat.Network], **labels: Any) -> None:
        if any(labels.items() <= line.items() for line in self.lines):
            return
        layers = probe.probe(make(), self.patches)["layers"].values()
        simple, pooled = (layer["best"][0]["average_precision"] for layer in layers)
        self.lines.append(
            {**labels, "simple": simple, "complex": pooled, "settings": self.settings}
        )
        print(labels, f"{simple:.3f} {pooled:.3f}", flush=True)
        hosts.on_first(
            lambda: storage.write(
                self.path, "".join(json.dumps(line) + "\n" for line in self.lines)
            )
        )

    def scores(self, kind: str, **labels: Any) -> np.ndarray:
        return np.array([line[kind] for line in self.lines if labels.items() <= line.items()])
