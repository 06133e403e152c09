"""A run's folder: its settings, metrics, checkpoints and model. Process 0 looks after it."""

import contextlib
import dataclasses
import functools
import json
import platform
import sys
from collections.abc import Callable, Iterator
from importlib.metadata import version
from typing import Any

import jax
from jax.sharding import Mesh

from jfeat import locks, storage
from jfeat.config import Config
from jfeat.config_file import VERSION, recorded
from jfeat.data.crops import Crops
from jfeat.data.sources import specs_of
from jfeat.errors import reading, require
from jfeat.network import Network
from jfeat.parallel import hosts
from jfeat.runs import checkpoints, model_file
from jfeat.runs.checkpoints import Metrics, Partial
from jfeat.runs.settings import layer_sizes

CONFIG, METRICS, SKIPPED, CHECKPOINTS = (
    "config.json",
    "metrics.jsonl",
    "skipped.json",
    "checkpoints",
)

RECORDED = ("jfeat", "jax", "jaxlib", "numpy", "pillow")  # whose versions can change a result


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


def _check_about(about: dict[str, Any]) -> None:
    require(about.get("version", 1) <= VERSION, "a later jfeat wrote it; upgrade jfeat")
    layer_sizes(recorded(about))
    data, _ = about["data"], about["reused"]
    kinds = [type(data[name]) for name in ("images", "checksum", "sources")]
    if kinds != [int, str, list] or not all(isinstance(name, str) for name in data["sources"]):
        raise ValueError("its data is not as jfeat writes it")
    for launch in [*about.get("launches", [])]:
        launch["mesh"], launch["device"], launch["from"]


def _launch(mesh: Mesh, reuse: storage.PathLike | None) -> dict[str, Any]:
    """How this process was started, and on what."""
    return {
        "command": sys.orig_argv,
        "mesh": "x".join(map(str, mesh.devices.shape)),
        "device": mesh.devices.flat[0].device_kind,
        "processes": jax.process_count(),
        "from": reuse and specs_of([reuse])[0],
        "versions": {
            "python": platform.python_version(),
            **{name: version(name) for name in RECORDED},
        },
    }


def _check_state(config: Config, below: Network, partial: Partial | None, metrics: Metrics) -> None:
    """That a checkpoint is of a run with these settings."""
    found = [(layer.whitener, layer.filters) for layer in below.layers] + (
        [partial[:2]] if partial else []
    )
    fits = 0 < len(found) <= len(config.layers) and {"layer", "stage"} <= metrics[-1].keys()
    for (whitener, filters), layer, (_, d, m) in zip(
        found, config.layers, layer_sizes(config), strict=False
    ):
        fits &= [a.shape for a in whitener] == [(d,), (d, m), (m, d)]
        fits &= filters is None or filters.shape == (layer.cells, m)
    if not fits or (partial and partial.iterations not in range(layer.iterations + 1)):
        raise ValueError("it is of a run with other settings")


class Run:
    def __init__(self, path: storage.PathLike, *, tensorboard: bool = False) -> None:
        self.path, self._tensorboard = storage.locate(path), tensorboard
        self._still_owned: Callable[[], None] = lambda: None

    def _has(self, name: str) -> bool:
        return hosts.on_first((self.path / name).exists)

    @property
    def finished(self) -> bool:
        return self._has(model_file.NAME)

    def about(self) -> dict[str, Any]:
        """The contents of config.json."""
        require(self._has(CONFIG), f"{self.path} is not a run: it has no {CONFIG}")

        def read() -> dict[str, Any]:
            with reading(self.path / CONFIG, "restore it, or choose another folder"):
                about = storage.read_json(self.path / CONFIG)
                _check_about(about)
            return about

        return hosts.on_first(read)

    def config(self) -> Config:
        return recorded(self.about())

    def metrics(self) -> Metrics:
        def read() -> Metrics:
            with reading(self.path / METRICS, "delete it to do without the training curves"):
                lines = (self.path / METRICS).read_bytes().splitlines()
                return [
                    {"stage": line["stage"], **line}
                    for line in map(json.loads, filter(bytes.strip, lines))
                ]

        return hosts.on_first(read) if self._has(METRICS) else []

    def unused(self) -> dict[str, str]:
        """What the run did not learn from, and why."""

        def read() -> dict[str, str]:
            with reading(self.path / SKIPPED, "delete it to do without that list"):
                return dict(storage.read_json(self.path / SKIPPED).items())

        return hosts.on_first(read) if self._has(SKIPPED) else {}

    @contextlib.contextmanager
    def owned(self) -> Iterator[None]:
        """Be the folder's one writer. A finished run needs none, and may be read-only."""
        if self.finished:
            yield
            return
        hosts.on_first(lambda: storage.check_writable(self.path))
        refusal = f"another jfeat is training in {self.path}; wait for it, or choose a new --out"
        with hosts.entered_on_first(locks.owning(self.path / CONFIG, refusal)) as still_owned:
            self._still_owned = still_owned or self._still_owned
            for name in (CONFIG, METRICS, SKIPPED, model_file.NAME):
                if hosts.is_first():
                    storage.remove_drafts(self.path / name)
            yield

    def _refuse(self, differences: list[str]) -> None:
        require(
            not differences,
            f"{self.path} holds another run: {'; '.join(sorted(differences))}. Choose a new --out",
        )

    def check(self, config: Config, reused: dict[str, Any] | None) -> None:
        """Refuse a folder that holds something else."""
        if self._has(CONFIG):
            about, settings = self.about(), json.loads(json.dumps(dataclasses.asdict(config)))
            self._refuse(list(_differences(about["config"], settings)))
            self._refuse(["it reuses other layers"] if about["reused"] != reused else [])
            return
        for name in (model_file.NAME, METRICS, SKIPPED, CHECKPOINTS):
            self._refuse([f"it has {name} but no {CONFIG}"] if self._has(name) else [])

    def claim(
        self,
        config: Config,
        reused: dict[str, Any] | None,
        crops: Crops,
        reuse: storage.PathLike | None,
    ) -> None:
        """Record what the run learns from, or check that it is what it learned from before."""
        launch = _launch(crops.mesh, reuse)
        if self._has(CONFIG):
            self._check_images(crops)
            about = self.about()
            if launch not in about.get("launches", [launch]) and not self.finished:
                about["launches"].append(launch)
                hosts.on_first(lambda: storage.write_json(self.path / CONFIG, about))
            return
        data = {
            "images": crops.usable,
            "checksum": crops.checksum,
            "sources": crops.manifest.specs,
            "account": [str(crops.account), *crops.account.notes],
        }
        about = {
            "version": VERSION,
            "config": dataclasses.asdict(config),
            "data": data,
            "reused": reused,
            "jax": jax.__version__,
            "launches": [launch],
        }

        def write() -> None:
            storage.write_json(self.path / CONFIG, about)
            storage.write_json(self.path / SKIPPED, dict(sorted(crops.account.unused.items())))

        hosts.on_first(write)

    def _check_images(self, crops: Crops) -> None:
        about, usable = self.about(), crops.usable
        if about["data"]["checksum"] != crops.checksum:  # one may be readable only now
            crops.leave_out(self.unused())
        why = (
            f"it learned from other images ({about['data']['images']} of them; these are {usable})"
        )
        if about.get("version", 1) < 3:
            why += (
                ". If the files are the same, this jfeat reads them better than the one that began "
                "the run (see the changelog), and only that one can finish it"
            )
        self._refuse([why] if about["data"]["checksum"] != crops.checksum else [])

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

        def write() -> None:
            self._still_owned()
            checkpoints.save(self.path / CHECKPOINTS, *checkpoints.flatten(below, partial, metrics))

        hosts.on_first(write)
        self.log(metrics)

    def restore(self) -> tuple[Network, Partial | None, Metrics] | None:
        folder = self.path / CHECKPOINTS
        damage = functools.partial(reading, folder, "delete that folder to train from the start")

        def read() -> bytes | None:
            with damage():
                found = checkpoints.restore(folder)
                return found and model_file.pack(*found)

        if (data := hosts.on_first(read)) is None:
            return None
        config = self.config()
        with damage():
            state = checkpoints.unflatten(*model_file.unpack(data))
            _check_state(config, *state)
        return state

    def finish(self, network: Network, metrics: Metrics) -> None:
        def write() -> None:
            self._still_owned()
            self._write_metrics(metrics)

        hosts.on_first(write)
        model_file.save_together(network, self.path)
        hosts.on_first(lambda: checkpoints.remove(self.path / CHECKPOINTS))
