"""One pass over all rows."""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jfeat.arrays import ceil_div, round_up
from jfeat.data.rows import Rows
from jfeat.devices import cores
from jfeat.monitor import Tick
from jfeat.parallel import mesh as meshes

T = TypeVar("T")


def prefetched(work: Callable[[Any], T], items: Iterable[Any], workers: int) -> Iterator[T]:
    """`map(work, items)` on threads, which keep only a little ahead."""
    with ThreadPoolExecutor(workers) as pool:
        running: collections.deque[Future[T]] = collections.deque()
        for item in items:
            running.append(pool.submit(work, item))
            if len(running) == workers + 2:  # so that a slow item leaves no thread idle
                yield running.popleft().result()
        yield from (future.result() for future in running)


def in_order(
    work: Callable[[Any], T], items: Sequence[Any], mesh: Mesh, *, threads: bool = True
) -> Iterator[T]:
    """`map(work, items)`, a few at a time if the mesh is a single CPU device.

    XLA's CPU back end gains little from more cores on tiles that fit a cache, but it runs
    separate calls side by side. With several devices, calls must keep their order.
    """
    if len(items) <= 1 or not threads or mesh.size > 1 or not meshes.is_cpu(mesh) or cores() == 1:
        yield from map(work, items)
        return
    yield from prefetched(work, items, min(len(items), cores(), 8))


def sweep(
    rows: Rows,
    start: Callable[[], T],
    add: Callable[[T, int, Array, Array], T],
    merge: Callable[[T, T], T],
    span_rows: int,
    tick: Tick,
    *,
    threads: bool = True,
) -> T:
    """`add` numbered batches to a fresh total for each span of rows, and `merge` the spans.

    Spans are cut and merged in a fixed order, so the result does not depend on the threads.
    """
    count = min(rows.batches, round_up(ceil_div(rows.batches * rows.size, span_rows), 2))

    def run(span: np.ndarray) -> T:
        total = start()
        for index in span:
            batch = rows.batch(int(index))  # read while the last one is being added
            total = add(jax.block_until_ready(total), int(index), *batch)
            tick()
        return total

    spans = np.array_split(np.arange(rows.batches), count)
    return functools.reduce(merge, in_order(run, spans, rows.mesh, threads=threads))
