"""The fused search for Hopper GPUs, in Pallas's Mosaic GPU. Scores never leave the registers.

A thread block takes a tile of rows and a span of centroids. One warpgroup copies operands into
a ring of shared-memory slots. The others multiply 64 rows each by a tile of centroids and fold
the result into a running best, which is kept per accumulator lane ([64, 8]) so that no value
crosses threads until the end.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jfeat.arrays import ceil_div, even_tile, pad_rows, round_up, varying_axes
from jfeat.kernels.portable import best_of_blocks
from jfeat.kernels.types import Codebook, Match

ROWS = 64  # of one wgmma
LANES = 8  # columns after which the accumulator's layout repeats
SLICE_BITS = 5  # hold the number of an 8-column slice within a tile
PACKABLE = 4096  # up to this d, an int8 dot leaves SLICE_BITS of an int32 free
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


def _pad_depth(a: Array) -> Array:
    size = a.dtype.itemsize
    row_bytes = a.shape[1] * size
    return jnp.pad(a, ((0, 0), (0, -row_bytes % tiling(row_bytes).depth // size)))


def arrange(book: Codebook) -> Codebook:
    """Pad codes to whole spans and whole copies."""
    codes = _pad_depth(book.codes)
    span, groups, together = _spans(book.k, tiling(codes.shape[1] * codes.dtype.itemsize))
    pad = functools.partial(pad_rows, rows=span * groups * together, repeat_first=True)
    bias = None if book.bias is None else pad(book.bias)
    return dataclasses.replace(book, codes=pad(codes), bias=bias)


def _full(value: float, dtype: Any) -> Array:
    return plgpu.layout_cast(jnp.full((ROWS, LANES), value, dtype), plgpu.Layout.WGMMA)


def _fold_packed(
    slices: list[Array], first: Array, best: Array, where: Array
) -> tuple[Array, Array]:
    """Integer scores carry their slice in the low bits: one multiply-add and one max each."""
    low = 2**SLICE_BITS - 1
    top = functools.reduce(jnp.maximum, [s * (low + 1) + (low - j) for j, s in enumerate(slices)])
    score = top & ~low
    better = score > best
    return jnp.maximum(score, best), jnp.where(better, first + low - (top & low), where)


def _fold_plain(
    slices: list[Array], first: Array, best: Array, where: Array
) -> tuple[Array, Array]:
    where = where - first  # so that each slice's number is a constant
    for j, score in enumerate(slices):
        best, where = jnp.maximum(score, best), jnp.where(score > best, _full(j, jnp.int32), where)
    return best, where + first


def search(book: Codebook, rows: Array, row_scale: Array) -> Match:
    rows = _pad_depth(rows)
    (n, d), size = rows.shape, rows.dtype.itemsize
    t = tiling(d * size)
    span, groups, together = _spans(book.k, t)
    height, depth = t.workers * ROWS, t.depth // size
    padded = round_up(n, height * t.cluster)
    tiles, steps = span // t.columns, d // depth
    free = SHARED_BYTES - t.resident * height * d * size
    slot_bytes = (t.columns + (not t.resident) * height) * t.depth
    stages = min(t.stages, free // slot_bytes, tiles * steps)
    integer, biased = rows.dtype == jnp.int8, book.bias is not None
    packed = integer and not biased and d <= PACKABLE
    shared = "pair" if t.cluster > 1 else None

    def body(
        x: Any, codes: Any, scale: Any, bias: Any, labels: Any, scores: Any, *scratch: Any
    ) -> None:
        x_ring, code_ring, x_ready, ready, spent = scratch
        group = lax.axis_index("worker")
        part = lax.axis_index("group") * together + lax.rem(lax.axis_index("block"), together)
        block = lax.div(lax.axis_index("block"), together) * t.cluster
        block += lax.axis_index("pair") if shared else 0
        own_rows = pl.ds(block * height, height)

        @pl.when(group == t.workers)
        def copy() -> None:
            plgpu.set_max_registers(24, action="decrease")
            for j in range(steps * t.resident):
                plgpu.copy_gmem_to_smem(
                    x.at[own_rows, pl.ds(j * depth, depth)], x_ring.at[j], x_ready
                )

            @pl.loop(0, tiles * steps)
            def _(i: Array) -> None:
                slot, cut = lax.rem(i, stages), pl.ds(lax.rem(i, steps) * depth, depth)
                tile = pl.ds(part * span + lax.div(i, steps) * t.columns, t.columns)
                pl.when(i >= stages)(lambda: plgpu.barrier_wait(spent.at[slot]))
                plgpu.copy_gmem_to_smem(
                    codes.at[tile, cut], code_ring.at[slot], ready.at[slot], collective_axes=shared
                )
                if not t.resident:
                    plgpu.copy_gmem_to_smem(x.at[own_rows, cut], x_ring.at[slot], ready.at[slot])

            for slot in range(stages):
                plgpu.barrier_wait(spent.at[slot])

        @pl.when(group < t.workers)
        def multiply() -> None:
            at_launch = 512 // (t.workers + 1) // 8 * 8
            registers = (at_launch * (t.workers + 1) - 24) // t.workers // 8 * 8
            plgpu.set_max_registers(registers, action="increase")
            mine = pl.ds(block * height + group * ROWS, ROWS)

            def vector(ref: Any, axis: int) -> Array:
                layout = plgpu.Layout.WGMMA.reduce(1 - axis)
                values = plgpu.load(ref, *_WHOLE, layout=layout, optimized=False)
                return lax.broadcast_in_dim(values, (ROWS, LANES), (axis,))

            def dots(tile: Array, acc: Any) -> Array:
                def release(j: Array | int) -> None:
                    plgpu.barrier_arrive(spent.at[lax.rem(tile * steps + j, stages)])

                def step(j: Array | int) -> None:
                    slot = lax.rem(tile * steps + j, stages)
                    plgpu.barrier_wait(ready.at[slot])
                    left = x_ring.at[j if t.resident else slot, pl.ds(group * ROWS, ROWS)]
                    plgpu.wgmma(acc, left, code_ring.at[slot].transpose((1, 0)))

                step(0)

                @pl.loop(1, steps, unroll=steps <= 4)
                def _(j: Array) -> None:
                    step(j)
                    plgpu.wgmma_wait(1)
                    release(j - 1)

                done = acc[...]
                release(steps - 1)
                return done

            def visit(tile: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
                kind = plgpu.ACC((ROWS, t.columns), jnp.int32 if integer else jnp.float32)
                raw = pl.run_scoped(functools.partial(dots, tile), kind)
                slices = []
                for j in range(0, t.columns, LANES):
                    s = raw[:, j : j + LANES]
                    s = s if packed else s.astype(jnp.float32)
                    if biased:
                        at = part * span + tile * t.columns + j
                        s = s * row_factor + vector(bias.at[pl.ds(at, LANES)], 1)
                    slices.append(jnp.abs(s) if book.absolute else s)
                fold = _fold_packed if packed else _fold_plain
                return fold(slices, tile * len(slices), *carry)

            row_factor = vector(scale.at[mine], 0) if biased else None
            if t.resident:
                plgpu.barrier_wait(x_ready)
            worst = _full(-(2**31), jnp.int32) if packed else _full(-jnp.inf, jnp.float32)
            best, where = lax.fori_loop(0, tiles, visit, (worst, _full(0, jnp.int32)))
            lane = plgpu.broadcasted_iota(jnp.int32, (ROWS, LANES), 1, layout=plgpu.Layout.WGMMA)
            top = best.max(axis=1)
            tied = best == lax.broadcast_in_dim(top, best.shape, (0,))
            labels[part, mine] = -jnp.where(tied, -(where * LANES + lane), -span).max(axis=1)
            scores[part, mine] = top.astype(jnp.float32) * (2.0**-SLICE_BITS if packed else 1.0)

    swizzle = (plgpu.TilingTransform((8, depth)), plgpu.SwizzleTransform(t.depth))  # type: ignore[abstract]
    consumed: dict[str, Any] = {"num_arrivals": t.workers, "num_barriers": stages}
    found = plgpu.kernel(
        body,
        out_type=[
            jax.ShapeDtypeStruct(
                (groups * together, padded), kind, manual_axis_type=varying_axes((rows, book))
            )
            for kind in (jnp.int32, jnp.float32)
        ],
        scratch_types=[
            plgpu.SMEM(
                (steps if t.resident else stages, height, depth), rows.dtype, transforms=swizzle
            ),
            plgpu.SMEM((stages, t.columns, depth), rows.dtype, transforms=swizzle),
            plgpu.Barrier(num_arrivals=steps),
            plgpu.Barrier(num_arrivals=1 if t.resident else 2, num_barriers=stages),
            plgpu.ClusterBarrier(collective_axes=(shared,), **consumed)
            if shared
            else plgpu.Barrier(**consumed),
        ],
        grid=(groups, padded // (height * t.cluster) * together),  # only the last may be long
        grid_names=("group", "block"),
        cluster=(t.cluster,) if shared else (),
        cluster_names=(shared,) if shared else (),
        num_threads=t.workers + 1,
        thread_name="worker",
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Warpgroup, unsafe_no_auto_barriers=True
        ),
    )(
        pad_rows(rows, padded),
        book.codes,
        pad_rows(row_scale, padded),
        book.bias if biased else row_scale,
    )
    return best_of_blocks(Match(found[0][:, :n, None], found[1][:, :n, None]), span)
