"""What every search kernel takes and returns."""

import dataclasses
from typing import Literal, NamedTuple

import jax
import numpy as np
from jax import Array

Precision = Literal["int8", "bfloat16", "float32"]
Kernel = Literal["portable", "hopper", "tpu"]

FAR = 1e37  # a squared distance beyond any real one, to which a few more can still be added


class Quantized(NamedTuple):
    """Points rounded to a precision."""

    codes: Array  # [n, d]
    sizes: Array  # [n, 4]; see `kernels.quantize`

    @property
    def scale(self) -> Array:
        return self.sizes[:, 0]

    @property
    def squares(self) -> Array:
        return self.sizes[:, 1]

    def handicapped(self, squares: Array) -> "Quantized":
        """As if each point were further from everything by these squared distances [n]."""
        return self._replace(sizes=self.sizes + squares[:, None] * np.float32([[0, 1, 0, 0]]))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Codebook:
    """Quantized centroids, padded for one kernel. Padding has the squared length `FAR`."""

    codes: Array  # [padded k, d]
    scale: Array  # [padded k]
    squares: Array  # [padded k]
    either_sign: bool = dataclasses.field(metadata={"static": True})  # c and -c are one centroid
    lanes: int = dataclasses.field(metadata={"static": True})  # how many candidates are wanted
    kernel: Kernel = dataclasses.field(metadata={"static": True})


class Candidates(NamedTuple):
    """Some centroids for each row, the nearest among them, and how near any other can be.

    A kernel deals the centroids into lanes. Each lane's winner is a candidate, and the nearest of
    the lanes' runners-up gives `rest`.
    """

    labels: Array  # [candidates, n] int32
    squares: Array  # [candidates, n]: squared distances between the rounded points
    rest: Array  # [n]: at most the squared distance to any other centroid
