"""The fused search for Hopper GPUs, in Pallas's Mosaic GPU. Scores never leave the registers.

A thread block takes a tile of rows and a span of centroids. One warpgroup copies operands into
a ring of shared-memory slots. The others multiply 64 rows each by a tile of centroids and fold
the result into a running best and runner-up, which are kept per accumulator lane ([64, 8]) so that
no value crosses threads until the end.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jfeat.arrays import ceil_div, even_tile, pad_rows, round_up, varying_axes
from jfeat.kernels.portable import joined
from jfeat.kernels.types import Candidates, Codebook, Quantized

ROWS = 64  # of one wgmma
LANES = 8  # columns after which the accumulator's layout repeats
SHARED_BYTES = 224 * 1024
_WHOLE: tuple[Any, ...] = (None,) if jax.__version_info__ < (0, 11) else ()  # load's index


class Tiling(NamedTuple):
    """How one shape is cut up."""

    workers: int  # warpgroups that multiply
    columns: int  # centroids in a tile
    depth: int  # bytes of a row in one copy
    resident: bool  # whether rows are copied once and stay in shared memory
    span: int  # the most centroids that a block visits
    together: int  # spans whose blocks run side by side and share rows in L2
    cluster: int  # blocks that share each copy of centroids
    stages: int  # the most slots in the ring


def tiling(row_bytes: int) -> Tiling:
    if row_bytes <= 64:
        return Tiling(4, 128, 64, True, 2**16, 1, 1, 8)
    if row_bytes <= 1024:
        return Tiling(2, 256, 128, True, 2**24 // row_bytes, 1, 2, 8)
    return Tiling(2, 256, 128, False, 4096, 2, 2, 8)


def _spans(k: int, t: Tiling) -> tuple[int, int, int]:
    """The centroids in a span, and the spans as [groups, together]."""
    together = min(t.together, ceil_div(k, t.span))
    group = even_tile(k, t.span * together, t.columns * together)
    return group // together, ceil_div(k, group), together


def padded_shape(codes: Array, lanes: int) -> tuple[int, int]:
    """Whole spans and whole copies."""
    (k, d), size = codes.shape, codes.dtype.itemsize
    t = tiling(d * size)
    return math.prod(_spans(k, t)), round_up(d * size, t.depth) // size


def _full(value: float, dtype: Any) -> Array:
    return plgpu.layout_cast(jnp.full((ROWS, LANES), value, dtype), plgpu.Layout.WGMMA)


Running = tuple[Array, Array, Array]  # each lane's best score, its slice, and the runner-up's score


def _fold(slices: list[Array], first: Array, running: Running) -> Running:
    best, where, second = running
    where = where - first  # so that each slice's number is a constant
    for j, score in enumerate(slices):
        second = jnp.maximum(second, jnp.minimum(score, best))
        best, where = jnp.maximum(score, best), jnp.where(score > best, _full(j, jnp.int32), where)
    return best, where + first, second


class _Plan:
    """The sizes of one search."""

    def __init__(self, book: Codebook, rows: Array) -> None:
        (n, d), size = rows.shape, rows.dtype.itemsize
        self.t = t = tiling(d * size)
        self.span, self.groups, self.together = _spans(len(book.codes), t)
        self.height, self.depth = t.workers * ROWS, t.depth // size
        self.padded = round_up(n, self.height * t.cluster)
        self.tiles, self.steps = self.span // t.columns, d // self.depth
        free = SHARED_BYTES - t.resident * self.height * d * size
        slot_bytes = (t.columns + (not t.resident) * self.height) * t.depth
        self.stages = min(t.stages, free // slot_bytes, self.tiles * self.steps)
        self.integer, self.either_sign = rows.dtype == jnp.int8, book.either_sign
        self.shared = "pair" if t.cluster > 1 else None


class _Refs(NamedTuple):
    """The kernel's inputs, outputs and scratch, in the order that it gets them."""

    x: Any
    codes: Any
    row_factor: Any  # twice the rows' scale
    scale: Any
    squares: Any
    labels: Any
    scores: Any  # a row's squared length, less its squared distance
    rest: Any
    x_ring: Any
    code_ring: Any
    x_ready: Any  # resident rows have arrived
    ready: Any  # a slot is full
    spent: Any  # every worker has finished with a slot


def _copy(p: _Plan, r: _Refs, part: Array, own_rows: Any) -> None:
    """The warpgroup that keeps the ring full."""
    plgpu.set_max_registers(24, action="decrease")
    for j in range(p.steps * p.t.resident):
        source = r.x.at[own_rows, pl.ds(j * p.depth, p.depth)]
        plgpu.copy_gmem_to_smem(source, r.x_ring.at[j], r.x_ready)

    @pl.loop(0, p.tiles * p.steps)
    def _(i: Array) -> None:
        slot, cut = lax.rem(i, p.stages), pl.ds(lax.rem(i, p.steps) * p.depth, p.depth)
        tile = pl.ds(part * p.span + lax.div(i, p.steps) * p.t.columns, p.t.columns)
        pl.when(i >= p.stages)(lambda: plgpu.barrier_wait(r.spent.at[slot]))
        plgpu.copy_gmem_to_smem(
            r.codes.at[tile, cut], r.code_ring.at[slot], r.ready.at[slot], collective_axes=p.shared
        )
        if not p.t.resident:
            plgpu.copy_gmem_to_smem(r.x.at[own_rows, cut], r.x_ring.at[slot], r.ready.at[slot])

    for slot in range(p.stages):
        plgpu.barrier_wait(r.spent.at[slot])


def _dots(p: _Plan, r: _Refs, group: Array, tile: Array, acc: Any) -> Array:
    """A worker's rows times one tile of centroids."""

    def release(j: Array | int) -> None:
        plgpu.barrier_arrive(r.spent.at[lax.rem(tile * p.steps + j, p.stages)])

    def step(j: Array | int) -> None:
        slot = lax.rem(tile * p.steps + j, p.stages)
        plgpu.barrier_wait(r.ready.at[slot])
        left = r.x_ring.at[j if p.t.resident else slot, pl.ds(group * ROWS, ROWS)]
        plgpu.wgmma(acc, left, r.code_ring.at[slot].transpose((1, 0)))

    step(0)

    @pl.loop(1, p.steps, unroll=p.steps <= 4)
    def _(j: Array) -> None:
        step(j)
        plgpu.wgmma_wait(1)
        release(j - 1)

    done = acc[...]
    release(p.steps - 1)
    return done


def _vector(ref: Any, axis: int) -> Array:
    values = plgpu.load(ref, *_WHOLE, layout=plgpu.Layout.WGMMA.reduce(1 - axis), optimized=False)
    return lax.broadcast_in_dim(values, (ROWS, LANES), (axis,))


def _multiply(p: _Plan, r: _Refs, group: Array, part: Array, block: Array) -> None:
    """A warpgroup that finds each lane's best of a span for its 64 rows."""
    t, at_launch = p.t, 512 // (p.t.workers + 1) // 8 * 8
    registers = (at_launch * (t.workers + 1) - 24) // t.workers // 8 * 8
    plgpu.set_max_registers(registers, action="increase")
    mine = pl.ds(block * p.height + group * ROWS, ROWS)
    row_factor = _vector(r.row_factor.at[mine], 0)

    def visit(tile: Array, running: Running) -> Running:
        kind = plgpu.ACC((ROWS, t.columns), jnp.int32 if p.integer else jnp.float32)
        raw = pl.run_scoped(functools.partial(_dots, p, r, group, tile), kind)
        slices = []
        for j in range(0, t.columns, LANES):
            own = pl.ds(part * p.span + tile * t.columns + j, LANES)
            s = raw[:, j : j + LANES].astype(jnp.float32)
            s = jnp.abs(s) if p.either_sign else s
            s = s * _vector(r.scale.at[own], 1) if p.integer else s
            slices.append(s * row_factor - _vector(r.squares.at[own], 1))
        return _fold(slices, tile * len(slices), running)

    if t.resident:
        plgpu.barrier_wait(r.x_ready)
    worst = _full(-jnp.inf, jnp.float32)
    best, where, second = lax.fori_loop(0, p.tiles, visit, (worst, _full(0, jnp.int32), worst))
    lanes = plgpu.broadcasted_iota(jnp.int32, (ROWS, LANES), 1, layout=plgpu.Layout.WGMMA)
    for lane in range(LANES):
        own, out = lanes == lane, part * LANES + lane
        r.labels[out, mine] = jnp.where(own, where * LANES + lanes, 0).max(axis=1)
        r.scores[out, mine] = jnp.where(own, best, worst).max(axis=1)
    r.rest[part, mine] = second.max(axis=1)


def _scratch(p: _Plan, dtype: Any) -> list[Any]:
    swizzle = (plgpu.TilingTransform((8, p.depth)), plgpu.SwizzleTransform(p.t.depth))  # type: ignore[abstract]
    consumed: dict[str, Any] = {"num_arrivals": p.t.workers, "num_barriers": p.stages}
    row_slots = p.steps if p.t.resident else p.stages
    return [
        plgpu.SMEM((row_slots, p.height, p.depth), dtype, transforms=swizzle),
        plgpu.SMEM((p.stages, p.t.columns, p.depth), dtype, transforms=swizzle),
        plgpu.Barrier(num_arrivals=p.steps),
        plgpu.Barrier(num_arrivals=1 if p.t.resident else 2, num_barriers=p.stages),
        plgpu.ClusterBarrier(collective_axes=(p.shared,), **consumed)
        if p.shared
        else plgpu.Barrier(**consumed),
    ]


def search(book: Codebook, rows: Quantized) -> Candidates:
    p, n = _Plan(book, rows.codes), len(rows.codes)

    def body(*refs: Any) -> None:
        r, group = _Refs(*refs), lax.axis_index("worker")
        part = lax.axis_index("group") * p.together + lax.rem(lax.axis_index("block"), p.together)
        block = lax.div(lax.axis_index("block"), p.together) * p.t.cluster
        block += lax.axis_index("pair") if p.shared else 0
        own_rows = pl.ds(block * p.height, p.height)
        pl.when(group == p.t.workers)(lambda: _copy(p, r, part, own_rows))
        pl.when(group < p.t.workers)(lambda: _multiply(p, r, group, part, block))

    parts, varying = p.groups * p.together, varying_axes((rows, book))
    blocks = p.padded // (p.height * p.t.cluster) * p.together
    labels, scores, rest = plgpu.kernel(
        body,
        out_type=[
            jax.ShapeDtypeStruct((parts * each, p.padded), kind, manual_axis_type=varying)
            for each, kind in ((LANES, jnp.int32), (LANES, jnp.float32), (1, jnp.float32))
        ],
        scratch_types=_scratch(p, rows.codes.dtype),
        grid=(p.groups, blocks),  # only the last may be long
        grid_names=("group", "block"),
        cluster=(p.t.cluster,) if p.shared else (),
        cluster_names=(p.shared,) if p.shared else (),
        num_threads=p.t.workers + 1,
        thread_name="worker",
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Warpgroup, unsafe_no_auto_barriers=True
        ),
    )(
        pad_rows(rows.codes, p.padded),
        book.codes,
        pad_rows(2 * rows.scale, p.padded),
        book.scale,
        book.squares,
    )
    squares, rest = (rows.squares[None] - a[:, :n] for a in (scores, rest))
    by_part = (a.reshape(parts, LANES, n) for a in (labels[:, :n], squares))
    return joined(Candidates(*by_part, rest), p.span)  # type: ignore[call-arg]
