"""A run's folder: its settings, metrics, checkpoints and model. Only process 0 touches it."""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any

import jax

from jfeat import storage
from jfeat.config import Config, LayerConfig
from jfeat.data.crops import Crops
from jfeat.errors import require
from jfeat.network import Network
from jfeat.parallel import hosts
from jfeat.runs import checkpoints, model_file
from jfeat.runs.checkpoints import Metrics, Partial

CONFIG, METRICS, SKIPPED, CHECKPOINTS = (
    "config.json",
    "metrics.jsonl",
    "skipped.json",
    "checkpoints",
)

VERSION = 2  # of config.json, which had no number at first


def _differences(old: Any, new: Any, name: str = "") -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old.keys() & new.keys():
            yield from _differences(old[key], new[key], f"{name}.{key}".lstrip("."))
    elif isinstance(old, list) and isinstance(new, list) and name == "layers":
        if len(old) != len(new):
            yield f"it has {len(old)} layers, not {len(new)}"
        yield from _differences(dict(enumerate(old)), dict(enumerate(new)), name)
    elif old != new:
        yield f"{name} is {old}, not {new}"


class Run:
    def __init__(self, path: storage.PathLike, *, tensorboard: bool = False) -> None:
        self.path, self._tensorboard = storage.locate(path), tensorboard

    def _has(self, name: str) -> bool:
        return hosts.on_first((self.path / name).exists)

    @property
    def finished(self) -> bool:
        return self._has(model_file.NAME)

    def about(self) -> dict[str, Any]:
        """The contents of config.json."""
        require(self._has(CONFIG), f"{self.path} is not a run: it has no {CONFIG}")
        return hosts.on_first(lambda: storage.read_json(self.path / CONFIG))

    def config(self) -> Config:
        saved = self.about()["config"]
        layers = tuple(LayerConfig(**layer) for layer in saved["layers"])
        return Config(**saved | {"layers": layers, "thumbnail": tuple(saved["thumbnail"])})

    def metrics(self) -> Metrics:
        if not self._has(METRICS):
            return []
        return [
            json.loads(line)
            for line in hosts.on_first((self.path / METRICS).read_text).splitlines()
        ]

    def _refuse(self, differences: list[str]) -> None:
        require(
            not differences,
            f"{self.path} holds another run: {'; '.join(sorted(differences))}. Choose a new --out",
        )

    def check(self, config: Config, reused: dict[str, Any] | None) -> None:
        """Refuse a folder that cannot be written or that holds something else."""
        if self._has(CONFIG):
            about, settings = self.about(), json.loads(json.dumps(dataclasses.asdict(config)))
            self._refuse(list(_differences(about["config"], settings)))
            self._refuse(["it reuses other layers"] if about["reused"] != reused else [])
            return
        for name in (model_file.NAME, METRICS, SKIPPED, CHECKPOINTS):
            self._refuse([f"it has {name} but no {CONFIG}"] if self._has(name) else [])
        hosts.on_first(lambda: storage.check_writable(self.path))

    def claim(self, config: Config, reused: dict[str, Any] | None, crops: Crops) -> None:
        """Record what the run learns from, or check that it is what it learned from before."""
        data = {"images": crops.usable, "checksum": crops.checksum, "sources": crops.manifest.specs}
        if self._has(CONFIG):
            old = self.about()["data"]
            differ = (
                f"it learned from other images ({old['images']} of them; these are {crops.usable})"
            )
            self._refuse([differ] if old["checksum"] != crops.checksum else [])
            return
        about = {
            "version": VERSION,
            "config": dataclasses.asdict(config),
            "data": data,
            "reused": reused,
            "jax": jax.__version__,
        }

        def write() -> None:
            storage.write_json(self.path / CONFIG, about)
            storage.write_json(self.path / SKIPPED, dict(crops.faults))

        hosts.on_first(write)

    def _write_metrics(self, metrics: Metrics) -> None:
        storage.write(self.path / METRICS, "".join(json.dumps(line) + "\n" for line in metrics))

    def _log_scalars(self, line: dict[str, Any]) -> None:
        from tensorboardX import SummaryWriter

        suffix = f".{line['layer']}.{line['stage']}{line.get('iteration', '')}"
        with SummaryWriter(str(self.path / "tensorboard"), filename_suffix=suffix) as writer:
            for name, value in line.items():
                if name not in ("layer", "iteration") and not isinstance(value, str):
                    writer.add_scalar(
                        f"layer{line['layer']}/{line['stage']}/{name}",
                        value,
                        line.get("iteration", 0),
                    )

    def log(self, metrics: Metrics) -> None:
        """Record the metrics, whose last line is new."""

        def write() -> None:
            self._write_metrics(metrics)
            if self._tensorboard:
                self._log_scalars(metrics[-1])

        hosts.on_first(write)

    def save(self, below: Network, partial: Partial | None, metrics: Metrics) -> None:
        """Checkpoint the finished layers and the state of the next, then `log`."""
        folder = self.path / CHECKPOINTS
        hosts.on_first(
            lambda: checkpoints.save(folder, *checkpoints.flatten(below, partial, metrics))
        )
        self.log(metrics)

    def restore(self) -> tuple[Network, Partial | None, Metrics] | None:
        def read() -> bytes | None:
            found = checkpoints.restore(self.path / CHECKPOINTS)
            return found and model_file.pack(*found)

        data = hosts.on_first(read)
        return None if data is None else checkpoints.unflatten(*model_file.unpack(data))

    def finish(self, network: Network, metrics: Metrics) -> None:
        def write() -> None:
            self._write_metrics(metrics)
            model_file.save(network, self.path)
            (self.path / CHECKPOINTS).rmtree(missing_ok=True)

        hosts.on_first(write)
