"""The fused search for TPUs, in Pallas. It has been interpreted and lowered, but never run on one.

Scores are laid out as [centroids, rows], so that every step is elementwise.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jfeat.arrays import even_tile, pad_rows, round_up, varying_axes
from jfeat.kernels.types import Candidates, Codebook, Quantized

VECTOR = 128  # values along the last axis of a register
LANES = 32  # candidates for each row
ROWS, COLUMNS, DEPTH = 1024, 512, 1024  # the largest tiles: about 11 MB of vector memory in all


def padded_shape(codes: Array, lanes: int) -> tuple[int, int]:
    """Whole tiles."""
    k, d = codes.shape
    return round_up(k, even_tile(k, COLUMNS, VECTOR)), round_up(d, even_tile(d, DEPTH, VECTOR))


def search(book: Codebook, rows: Quantized) -> Candidates:
    (n, d), k = rows.codes.shape, len(book.codes)
    height, columns, depth = (
        even_tile(*sizes, VECTOR) for sizes in ((n, ROWS), (k, COLUMNS), (d, DEPTH))
    )
    padded, summed = round_up(n, height), jnp.int32 if book.codes.dtype == jnp.int8 else jnp.float32

    def body(*refs: Any) -> None:
        x, codes, row_factor, scale, squares, labels, best, second, dots = refs
        tile, step = pl.program_id(1), pl.program_id(2)

        @pl.when((tile == 0) & (step == 0))
        def _() -> None:
            labels[...] = jnp.zeros(labels.shape, jnp.int32)
            best[...] = second[...] = jnp.full(best.shape, -jnp.inf, jnp.float32)

        @pl.when(step == 0)
        def _() -> None:
            dots[...] = jnp.zeros(dots.shape, summed)

        both_last = (((1,), (1,)), ((), ()))
        dots[...] += lax.dot_general(codes[...], x[...], both_last, lax.Precision.DEFAULT, summed)

        @pl.when(step == d // depth - 1)
        def _() -> None:
            lanes = lax.broadcasted_iota(jnp.int32, labels.shape, 0) + tile * columns
            where, top, runner_up = labels[...], best[...], second[...]
            for j in range(0, columns, LANES):
                own = pl.ds(j, LANES)
                s = dots[own, :].astype(jnp.float32)
                s = jnp.abs(s) if book.either_sign else s
                s = s * scale[own, :] * row_factor[...] - squares[own, :]
                runner_up = jnp.maximum(runner_up, jnp.minimum(s, top))
                where, top = jnp.where(s > top, lanes + j, where), jnp.maximum(s, top)
            labels[...], best[...], second[...] = where, top, runner_up

    by_centroid = pl.BlockSpec((columns, 1), lambda i, j, step: (j, 0))
    operands = (
        pad_rows(rows.codes, padded),
        book.codes,
        pad_rows(2 * rows.scale, padded)[None],
        book.scale[:, None],
        book.squares[:, None],
    )
    labels, *scores = pl.pallas_call(
        body,
        out_shape=[
            jax.ShapeDtypeStruct((LANES, padded), kind, manual_axis_type=varying_axes(operands))
            for kind in (jnp.int32, jnp.float32, jnp.float32)
        ],
        grid=(padded // height, k // columns, d // depth),
        in_specs=[
            pl.BlockSpec((height, depth), lambda i, j, step: (i, step)),
            pl.BlockSpec((columns, depth), lambda i, j, step: (j, step)),
            pl.BlockSpec((1, height), lambda i, j, step: (0, i)),
            by_centroid,
            by_centroid,
        ],
        out_specs=[pl.BlockSpec((LANES, height), lambda i, j, step: (0, i))] * 3,
        scratch_shapes=[pltpu.VMEM((columns, height), summed)],
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary", "arbitrary")
        ),
    )(*operands)
    squares, others = (rows.squares[None] - a[:, :n] for a in scores)
    return Candidates(labels[:, :n], squares, others.min(axis=0))
