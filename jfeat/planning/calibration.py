"""Measuring the rates of the devices at hand, in some seconds. All hosts do it at once."""

import functools
import io
import math
import tempfile
import time
import timeit
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from PIL import Image

from jfeat import cache, devices, storage
from jfeat.clustering.passes import Passes
from jfeat.clustering.ways import Learner
from jfeat.config import Config
from jfeat.data.crops import Crops, cut
from jfeat.data.rows import HostRows
from jfeat.kernels.portable import product
from jfeat.parallel import hosts
from jfeat.parallel import mesh as meshes
from jfeat.parallel.mesh import BY_DATA, DATA, WHOLE
from jfeat.planning import costs
from jfeat.planning.rates import Rates
from jfeat.runs import checkpoints

LINK = 1.25e9  # bytes a second that are assumed where there is no second device to measure with
LONGEST_START = 30  # seconds; a process that is older has done more than start
PATIENCE = 0.4  # seconds for which each figure is measured


def _seconds(work: Callable[[], Any]) -> float:
    """For one call, once it is compiled. Every host makes the same number of them."""
    jax.block_until_ready(work())
    once = max(hosts.collect(timeit.timeit(lambda: jax.block_until_ready(work()), number=1)))
    count = math.ceil(min(PATIENCE / once, 200))
    return timeit.timeit(lambda: jax.block_until_ready(work()), number=count) / count


def _on_each(mesh: Any, f: Callable[..., Any], *shapes: tuple[int, ...], dtype: Any) -> float:
    """Seconds for `f` of random arrays, on every device at once."""
    rng = np.random.default_rng(0)
    own = [(100 * rng.random(shape, np.float32) - 50).astype(dtype) for shape in shapes]
    given, run = meshes.shard_rows(mesh, lambda _: own), meshes.spread(mesh, f, BY_DATA, BY_DATA)
    return _seconds(lambda: run(*given))


def _link(mesh: Any) -> tuple[float, float]:
    """Bytes a second, and the latency of a step."""
    if mesh.size == 1:
        return LINK, 1e-4

    def seconds(values: int) -> float:
        return _on_each(mesh, lambda a: jax.lax.psum(a, DATA), (values,), dtype=np.float32)

    values, least = 2**18 if devices.on_cpu() else 2**26, seconds(1)
    moving = max(seconds(values) - least, 1e-6)
    return 8 * values * (mesh.size - 1) / mesh.size / moving, least / (2 * math.log2(mesh.size))


def _pass(mesh: Any, rates: Rates) -> tuple[float, float]:
    """Seconds for a row beyond what `rates` account for, and to compile a fit."""
    n, k, d = 2**16 if rates.is_cpu else 2**21, 1024, 64
    x = np.random.default_rng(0).standard_normal((n, d), np.float32)
    rows, clock = HostRows(mesh, [x] * mesh.size), [time.perf_counter()]
    start = x[:k] / np.linalg.norm(x[:k], axis=1, keepdims=True)
    passes, shares = Passes(jax.random.key(0), rows, start, Learner("gain-shape"), 4), []
    for found in passes.run(range(4), int):
        clock.append(time.perf_counter())
        shares.append(found.searched)
    seconds, share = float(np.mean(np.diff(clock)[1:])), float(np.mean(shares[1:]))
    left = seconds - costs.summing(rates, k, d, mesh.size, 1)
    return max(left / n - costs.row_seconds(rates, k, d, share), 0), clock[1] - clock[0] - seconds


def _images(mesh: Any) -> tuple[float, float]:
    """Images that are decoded in a second, and seconds to cut a crop."""
    noise = np.random.default_rng(0).integers(256, size=(30, 40, 3), dtype=np.uint8)
    Image.fromarray(noise).resize((320, 240)).save(jpeg := io.BytesIO(), "JPEG")
    count, began = 512, time.perf_counter()
    crops = Crops([jpeg.getvalue()] * count * mesh.size, Config(), mesh, check=False)
    decoding = count / (time.perf_counter() - began)
    run = meshes.spread(mesh, functools.partial(cut, size=crops.size), (WHOLE, BY_DATA), BY_DATA)
    return decoding, _seconds(lambda: run(crops.key, crops.draws(0, 1024, 2**30))) / 1024


def _checkpoints() -> list[float]:
    """Seconds for a process's first small one, and for a later one."""
    with tempfile.TemporaryDirectory(dir=cache.folder()) as folder:
        save = functools.partial(checkpoints.save, storage.locate(folder), {"a": np.ones(9)}, {})
        return timeit.repeat(save, number=1, repeat=2)


def calibrate() -> Rates:
    mesh, cpu = meshes.make_mesh(), devices.on_cpu()
    starting = min(time.time() - psutil.Process().create_time(), LONGEST_START)
    n, d, k = (2048, 512, 1024) if cpu else (8192,) * 3
    int8, bfloat16, float32 = (
        2 * n * d * k / _on_each(mesh, product, (n, d), (k, d), dtype=dtype)
        for dtype in (jnp.int8, jnp.bfloat16, np.float32)
    )
    values = 2**21 if cpu else 2**27
    stream = 8 * values / _on_each(mesh, jnp.negative, (values,), dtype=np.float32)
    kind = jax.local_devices()[0].device_kind
    source = f"a calibration on {mesh.size} x {kind} here"
    source += f", with links of {8e-9 * LINK:g} Gbit/s assumed" * (mesh.size == 1)
    products = int8, bfloat16, float32
    rates = Rates(source, devices.memory(), *products, stream, *_link(mesh), is_cpu=cpu)
    (row, compiling), (decoding, crop) = _pass(mesh, rates), _images(mesh)
    first, saving = hosts.on_first(_checkpoints)
    rates = rates._replace(starting=starting + first - saving, saving=saving)
    resident = psutil.Process().memory_info().rss / jax.local_device_count() if cpu else 0
    rates = rates._replace(
        row=row, crop=crop, decoding=decoding, compiling=compiling, resident=resident
    )
    return Rates(*hosts.collect(rates)[0])
