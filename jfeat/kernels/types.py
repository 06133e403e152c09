"""What every search kernel takes and returns."""

import dataclasses
from typing import Literal, NamedTuple

import jax
from jax import Array

Precision = Literal["int8", "bfloat16", "float32"]
Metric = Literal["dot", "absolute", "distance"]
Kernel = Literal["portable", "hopper", "tpu"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Codebook:
    """Centroids rounded and laid out for one kernel.

    A kernel scores row i against centroid j as `dot`, `|dot|` or, when there is a bias,
    `dot * row_scale[i] + bias[j]`. It pads with copies of centroid 0, which lose every tie.
    """

    codes: Array  # [k, d] before the kernel arranges it
    bias: Array | None  # [k] before the kernel arranges it
    scale: Array  # []: a centroid is its code times this
    k: int = dataclasses.field(metadata={"static": True})
    absolute: bool = dataclasses.field(metadata={"static": True})
    kernel: Kernel = dataclasses.field(metadata={"static": True})


class Rounded(NamedTuple):
    """Rows at a codebook's precision."""

    codes: Array  # [n, d]
    scale: Array  # [n]: a row is its code times this


class Match(NamedTuple):
    """Each row's best centroids, best first."""

    labels: Array  # [n, count] int32
    scores: Array  # [n, count] float32; higher is better
