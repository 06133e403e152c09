"""From images to a trained network, in a run folder that resumes."""

import contextlib
import logging
import time
from importlib.util import find_spec
from typing import Any

import jax

from jfeat import storage
from jfeat.config import Config
from jfeat.data.crops import Crops
from jfeat.errors import require
from jfeat.monitor import Monitor
from jfeat.network import Network
from jfeat.parallel import hosts, stopping
from jfeat.parallel import mesh as meshes
from jfeat.runs import model_file
from jfeat.runs.checkpoints import Metrics, Partial
from jfeat.runs.folder import Run
from jfeat.runs.settings import layer_sizes
from jfeat.training import room
from jfeat.training.layers import fit_layer

log = logging.getLogger("jfeat")

# A checkpoint waits until there has been a second of work for each so many bytes of the layer being
# learned. That keeps checkpoints to a few percent of the time, and always allows a small one.
SAVED_A_SECOND = 2**23


def layer_key(config: Config, number: int) -> jax.Array:
    """Layers count from 1; the crops have the key before."""
    return jax.random.fold_in(jax.random.key(config.seed), number)


def _reusable(path: storage.PathLike, config: Config) -> tuple[Network, dict[str, Any]]:
    """Another run's lower layers, as far as their settings are this config's."""
    network, other = model_file.load(path), Run(path).config()
    for name in ("crop", "colour"):
        require(
            getattr(other, name) == getattr(config, name),
            f"{path} has {name} {getattr(other, name)}; use the same",
        )
    require(len(config.layers) > 1, "there is only one layer, so none below it to reuse")
    same = [a == b for a, b in zip(other.layers, config.layers[:-1], strict=False)]
    changed = [k for k, v in vars(other.layers[0]).items() if v != getattr(config.layers[0], k)]
    require(
        same[0],
        f"the first layer of {path} differs in {', '.join(changed)}; give the same settings",
    )
    network = network.lowest([*same, False].index(False))
    return network, {"layers": len(network.layers), "checksum": model_file.checksum(network)}


def train(
    sources: Any,
    config: Config = Config(),
    *,
    out: storage.PathLike | None = None,
    mesh: meshes.MeshLike = None,
    reuse: storage.PathLike | None = None,
    cache_bytes: int | None = None,
    profile: bool = False,
    tensorboard: bool = False,
    progress: bool = True,
) -> Network:
    """Learn a network from unlabelled images.

    Args:
        sources: One source or a list; see docs/data.md.
        config: The settings.
        out: The run folder. Calling again with the same one resumes, or loads the finished model.
        mesh: See `make_mesh`.
        reuse: A finished run, whose lower layers are taken as far as their settings are the same.
        cache_bytes: Room on each device for whitened rows. It changes the time, never the result.
        profile: Whether to write a JAX trace into `out`/profile.
        tensorboard: Whether to log the metrics into `out`/tensorboard too.
        progress: Whether to show progress bars.
    """
    hosts.start_hosts()
    layer_sizes(config)
    mesh = meshes.make_mesh(mesh)
    room.require_room(config, mesh, cache_bytes)
    require(
        not profile or (out and not storage.is_remote(out)), "a profile needs a local run folder"
    )
    require(not tensorboard or out, "TensorBoard logs need a run folder")
    require(
        not tensorboard or find_spec("tensorboardX"),
        "install jfeat's tensorboard extra, or: pip install tensorboardX",
    )
    network, reused = Network(crop=config.crop, channels=config.channels), None
    if reuse is not None:
        network, reused = _reusable(reuse, config)
    run = None if out is None else Run(out, tensorboard=tensorboard)

    with contextlib.ExitStack() as stack:
        if run:
            stack.enter_context(run.owned())
            run.check(config, reused)
        monitor = Monitor(progress and hosts.is_first(), stack.enter_context(hosts.watchdog()))
        began = time.perf_counter()
        crops = Crops(sources, config, mesh, monitor)
        seconds = round(time.perf_counter() - began, 3)
        partial: Partial | None = None
        metrics: Metrics = [{"stage": "decoding", "seconds": seconds, "images": crops.usable}]
        if run:
            run.claim(config, reused, crops, reuse)
            if run.finished:
                log.info("%s is already finished", out)
                return model_file.load(run.path)
            if restored := run.restore():
                network, partial, metrics = restored
                log.info("resuming after layer %s's %s", metrics[-1]["layer"], metrics[-1]["stage"])
                while partial and metrics[-1].get("iteration", 0) > partial.iterations:
                    metrics.pop()  # these iterations are about to run again
            told_to_stop = stack.enter_context(stopping.on_sigterm())
            if profile:
                options = jax.profiler.ProfileOptions()
                options.python_tracer_level = 0
                stack.enter_context(
                    jax.profiler.trace(run.path / "profile", profiler_options=options)
                )

        saved = time.perf_counter()

        def record(figures: dict[str, Any], state: Partial | Network) -> None:
            nonlocal saved
            metrics.append(figures)
            monitor.on_tick()
            if not run:
                return
            below, partial = (state, None) if isinstance(state, Network) else (network, state)
            size = sum(
                getattr(a, "nbytes", 0) for a in jax.tree.leaves(partial or below.layers[-1])
            )
            due = size <= SAVED_A_SECOND * (1 + time.perf_counter() - saved)
            if not (hosts.on_first(lambda: due) or told_to_stop()):
                return run.log(metrics)
            if partial:
                filters, memory = meshes.to_host(crops.mesh, (partial.filters, partial.memory))
                partial = partial._replace(filters=filters, memory=memory)
            run.save(below, partial, metrics)
            saved = time.perf_counter()
            if told_to_stop():
                stopping.leave()

        for index in range(len(network.layers), len(config.layers)):
            layer = fit_layer(
                layer_key(config, index + 1),
                crops,
                config.layers[index],
                network,
                cache_bytes=cache_bytes,
                resume=partial,
                record=record,
            )
            network, partial = network.stack(layer), None
        if run:
            run.finish(network, metrics)
    return network
