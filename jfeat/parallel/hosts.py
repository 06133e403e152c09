"""Several processes as one job. With a single process, nothing here opens a port."""

import collections
import contextlib
import faulthandler
import functools
import json
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from jfeat import devices
from jfeat.errors import InputError, is_expected, require

T = TypeVar("T")

SILENCE_SECONDS = 30  # after which a process that sends no heartbeat counts as dead


def start_hosts() -> None:
    """Join a job of several processes if, and only if, the environment asks for one.

    JFEAT_COORDINATOR is HOST:PORT, with JFEAT_PROCESSES and JFEAT_PROCESS, or "auto" to have JAX
    find the cluster. Call this before any other use of JAX; the scripts in launch/ rely on it.
    """
    if (
        coordinator := os.environ.get("JFEAT_COORDINATOR")
    ) and not jax.distributed.is_initialized():
        _join(coordinator)
    if jax.distributed.is_initialized():
        _agree_on_devices()


@functools.cache
def _agree_on_devices() -> None:
    """All hosts must choose the same shapes, which follow the devices' memory."""
    own = [jax.local_devices()[0].device_kind, jax.local_device_count()]
    counts = collections.Counter(device.process_index for device in jax.devices())
    if len(set(counts.values())) > 1:
        jax.distributed.shutdown()  # which waits until the slowest host has seen this too
        raise InputError(
            f"the hosts have {', '.join(map(str, counts.values()))} devices; give each the same "
            "number, as with CUDA_VISIBLE_DEVICES"
        )
    require(agree(own), "the hosts have devices of different kinds; use those of one kind")
    devices.share_memory(min(collect(devices.memory())))


def _own_gpus() -> dict[str, Any]:
    """Under Slurm JAX takes one GPU for each task, although a lone task on a node has them all."""
    visible, tasks = os.environ.get("CUDA_VISIBLE_DEVICES"), os.environ.get("SLURM_NTASKS")
    alone = visible and tasks and tasks == os.environ.get("SLURM_STEP_NUM_NODES")
    return {"local_device_ids": list(range(len(str(visible).split(","))))} if alone else {}


def _join(coordinator: str) -> None:
    # Hosts would share the tuning of a program, and wait for one that has it in its cache.
    os.environ["XLA_FLAGS"] = f"--xla_gpu_shard_autotuning=false {os.environ.get('XLA_FLAGS', '')}"
    options = _own_gpus()
    if coordinator != "auto":
        count, index = (os.environ.get(name, "") for name in ("JFEAT_PROCESSES", "JFEAT_PROCESS"))
        require(
            count.isdigit() and index.isdigit() and int(index) < int(count) and ":" in coordinator,
            "set JFEAT_COORDINATOR to HOST:PORT, JFEAT_PROCESSES to a count, "
            "and JFEAT_PROCESS below it",
        )
        options = {
            "coordinator_address": coordinator,
            "num_processes": int(count),
            "process_id": int(index),
            "cluster_detection_method": "deactivate",
        }
        if (host := coordinator.rpartition(":")[0]) in ("127.0.0.1", "localhost"):
            options["coordinator_bind_address"] = coordinator
            _keep_collectives_on(host)
    jax.config.update("jax_enable_preemption_service", False)  # it would take over SIGTERM
    jax.distributed.initialize(heartbeat_timeout_seconds=SILENCE_SECONDS, **options)
    report = sys.excepthook

    def report_and_leave(*error: Any) -> None:
        report(*error)
        leave(1)

    sys.excepthook = report_and_leave


def _keep_collectives_on(host: str) -> None:
    """CPU collectives listen on the machine's public address, and JAX has no setting for it."""
    from jaxlib import _jax

    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, hostname=host
    )


def leave(status: int) -> NoReturn:
    """Exit. A normal exit would wait for the other processes, which may be waiting for this one."""
    if not jax.distributed.is_initialized():
        sys.exit(status)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


@contextlib.contextmanager
def watchdog() -> Iterator[Callable[[], None]]:
    """With several processes, exit unless what is yielded is called every JFEAT_STALL seconds."""
    if jax.process_count() == 1:
        yield lambda: None
        return

    def feed() -> None:
        faulthandler.dump_traceback_later(
            float(os.environ.get("JFEAT_STALL", "1800")), exit=True, file=2
        )

    feed()
    try:
        yield feed
    finally:
        faulthandler.cancel_dump_traceback_later()


def is_first() -> bool:
    return jax.process_index() == 0


def place() -> tuple[int, int]:
    """This process's number, and how many there are."""
    return jax.process_index(), jax.process_count()


def _as_words(data: bytes, size: int) -> np.ndarray:
    return np.frombuffer(data.ljust(size + 4 - size % 4, b"\0"), np.uint32)


def collect_bytes(data: bytes) -> list[bytes]:
    """Every process's bytes, on every process."""
    if jax.process_count() == 1:
        return [data]
    sizes = multihost_utils.process_allgather(np.int32(len(data)))
    rows = multihost_utils.process_allgather(
        _as_words(data, max(256, 1 << int(sizes.max()).bit_length()))
    )
    return [row.tobytes()[:size] for row, size in zip(rows, sizes, strict=True)]


def collect(value: Any) -> list[Any]:
    """Every process's JSON value, on every process."""
    return [json.loads(data) for data in collect_bytes(json.dumps(value).encode())]


@functools.cache
def _trader() -> tuple[jax.NamedSharding, Any]:
    firsts = [jax.local_devices(process)[0] for process in range(jax.process_count())]
    mesh, spec = jax.sharding.Mesh(np.array(firsts), "hosts"), jax.P("hosts")
    swap = functools.partial(jax.lax.all_to_all, axis_name="hosts", split_axis=0, concat_axis=0)
    return jax.NamedSharding(mesh, spec), jax.jit(
        jax.shard_map(swap, mesh=mesh, in_specs=spec, out_specs=spec)
    )


def trade(parcels: np.ndarray) -> np.ndarray:
    """Send `parcels[p]` to process p. Returns what each process sent to this one."""
    sharding, swap = _trader()
    sent = jax.make_array_from_process_local_data(sharding, parcels)
    return np.asarray(swap(sent).addressable_data(0))


def agree(value: Any) -> bool:
    return all(other == value for other in collect(value))


def on_first(work: Callable[[], T]) -> T:
    """Do `work` on process 0 alone. All get its result, which is JSON or bytes, or its error."""
    if jax.process_count() == 1:
        return work()
    result: Any = None
    note: dict[str, Any] = {}
    failure = None
    if is_first():
        try:
            result = work()
            note = {"bytes": len(result)} if isinstance(result, bytes) else {"value": result}
        except Exception as error:
            if not is_expected(error):
                raise
            failure = error
            note = {"error": str(error)}
    note = collect(note)[0]
    if "error" in note:
        raise failure or InputError(note["error"])
    if "value" in note:
        return note["value"]
    words = multihost_utils.broadcast_one_to_all(_as_words(result or b"", note["bytes"]))
    return words.tobytes()[: note["bytes"]]


@contextlib.contextmanager
def entered_on_first(context: contextlib.AbstractContextManager[T]) -> Iterator[T | None]:
    """A context that process 0 alone enters. If it cannot, all get its error."""
    with contextlib.ExitStack() as stack:
        held: list[T] = []
        on_first(lambda: held.append(stack.enter_context(context)))
        yield held[0] if held else None
