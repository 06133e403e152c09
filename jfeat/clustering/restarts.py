"""Small fits cost little but their calls, so their starts race each other in a single one."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jfeat.arrays import take
from jfeat.clustering.ways import Learner
from jfeat.data.rows import Rows
from jfeat.kmeans import lloyd, plan


def is_small(rows: Rows, k: int, restarts: int) -> bool:
    work = restarts * rows.size * (k + 16) * (rows.d + 16)
    return rows.mesh.size == rows.batches == 1 and work < plan.WORTHWHILE // 4


@functools.partial(jax.jit, static_argnames=("how", "iterations"))
def winner(
    keys: list[Array], starts: list[Array], x: Any, weights: Array, how: Learner, iterations: int
) -> Array:
    """The number of the start that leads to the lowest objective."""
    rows = take(x, jnp.arange(len(weights), dtype=jnp.int32))
    options = {name: value for name, value in vars(how).items() if name != "batch_size"}
    fit = functools.partial(lloyd, x=rows, weights=weights, iterations=iterations, **options)
    return jnp.argmin(jax.vmap(fit)(jnp.stack(keys), jnp.stack(starts))[1].objective[:, -1])
