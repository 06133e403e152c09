"""The fused search for TPUs, in Pallas. It has been interpreted and lowered, but never run on one.

Scores are laid out as [centroids, rows], so that each row's running best stays in one lane.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jfeat.arrays import even_tile, pad_rows, round_up, varying_axes
from jfeat.kernels.types import Codebook, Match

LANES = 128
ROWS, COLUMNS, DEPTH = 1024, 512, 1024  # the largest tiles: about 11 MB of vector memory in all


def _pad_depth(a: Array) -> Array:
    return jnp.pad(a, ((0, 0), (0, -a.shape[1] % even_tile(a.shape[1], DEPTH, LANES))))


def arrange(book: Codebook) -> Codebook:
    """Pad codes to whole tiles, and make the bias a column."""
    k = round_up(book.k, even_tile(book.k, COLUMNS, LANES))
    bias = None if book.bias is None else pad_rows(book.bias, k, repeat_first=True)[:, None]
    return dataclasses.replace(
        book, codes=pad_rows(_pad_depth(book.codes), k, repeat_first=True), bias=bias
    )


def search(book: Codebook, rows: Array, row_scale: Array) -> Match:
    rows = _pad_depth(rows)
    (n, d), k = rows.shape, len(book.codes)
    height, columns, depth = (
        even_tile(*sizes, LANES) for sizes in ((n, ROWS), (k, COLUMNS), (d, DEPTH))
    )
    padded, summed = round_up(n, height), jnp.int32 if rows.dtype == jnp.int8 else jnp.float32

    def body(x: Any, codes: Any, scale: Any, bias: Any, labels: Any, best: Any, dots: Any) -> None:
        tile, step = pl.program_id(1), pl.program_id(2)

        @pl.when((tile == 0) & (step == 0))
        def _() -> None:
            labels[...] = jnp.zeros(labels.shape, jnp.int32)
            best[...] = jnp.full(best.shape, -jnp.inf, jnp.float32)

        @pl.when(step == 0)
        def _() -> None:
            dots[...] = jnp.zeros(dots.shape, summed)

        both_last = (((1,), (1,)), ((), ()))
        dots[...] += lax.dot_general(codes[...], x[...], both_last, lax.Precision.DEFAULT, summed)

        @pl.when(step == d // depth - 1)
        def _() -> None:
            scores = dots[...].astype(jnp.float32)
            scores = scores if book.bias is None else scores * scale[...] + bias[...]
            scores = jnp.abs(scores) if book.absolute else scores
            top = scores.max(axis=0, keepdims=True)
            index = lax.broadcasted_iota(jnp.int32, scores.shape, 0).astype(jnp.float32)
            first = (
                jnp.where(scores == top, index, columns)
                .min(axis=0, keepdims=True)
                .astype(jnp.int32)
            )
            labels[...] = jnp.where(top > best[...], tile * columns + first, labels[...])
            best[...] = jnp.maximum(top, best[...])

    by_row = pl.BlockSpec((1, height), lambda i, j, step: (0, i))
    operands = (
        pad_rows(rows, padded),
        book.codes,
        pad_rows(row_scale, padded)[None],
        jnp.zeros((k, 1), jnp.float32) if book.bias is None else book.bias,
    )
    labels, scores = pl.pallas_call(
        body,
        out_shape=[
            jax.ShapeDtypeStruct((1, padded), kind, manual_axis_type=varying_axes(operands))
            for kind in (jnp.int32, jnp.float32)
        ],
        grid=(padded // height, k // columns, d // depth),
        in_specs=[
            pl.BlockSpec((height, depth), lambda i, j, step: (i, step)),
            pl.BlockSpec((columns, depth), lambda i, j, step: (j, step)),
            by_row,
            pl.BlockSpec((columns, 1), lambda i, j, step: (j, 0)),
        ],
        out_specs=[by_row, by_row],
        scratch_shapes=[pltpu.VMEM((columns, height), summed)],
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary", "arbitrary")
        ),
    )(*operands)
    return Match(labels[0, :n, None], scores[0, :n, None])
