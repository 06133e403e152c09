"""From filters' scores [..., k] to simple cells' responses [..., cells]."""

import dataclasses
from collections.abc import Callable
from typing import Literal

import jax.numpy as jnp
from jax import Array

Name = Literal["abs", "linear", "relu", "triangle"]
Activation = Name | Callable[[Array], Array]


@dataclasses.dataclass(frozen=True)
class Above:
    """max(0, a - threshold): one half of `relu`."""

    threshold: float

    def __call__(self, a: Array) -> Array:
        return jnp.maximum(a - self.threshold, 0)


def relu(a: Array, *, threshold: float) -> Array:
    """Each filter's cell, and then each negated filter's: [..., k] -> [..., 2k].

    >>> relu(jnp.array([2.0, -3.0, 0.5]), threshold=1.0).tolist()
    [1.0, 0.0, 0.0, 0.0, 2.0, 0.0]
    """
    return Above(threshold)(jnp.concatenate([a, -a], axis=-1))


def triangle(scores: Array) -> Array:
    """How much nearer than the mean each centroid is, if scores are negated distances.

    From Coates, Lee and Ng (2011).

    >>> triangle(-jnp.array([1.0, 2.0, 6.0])).tolist()
    [2.0, 1.0, 0.0]
    """
    return jnp.maximum(scores - scores.mean(axis=-1, keepdims=True), 0)


def whole(activation: Activation, threshold: float) -> Callable[[Array], Array]:
    """An activation as a function."""
    named: dict[str, Callable[[Array], Array]] = {
        "abs": jnp.abs,
        "linear": jnp.positive,
        "relu": lambda a: relu(a, threshold=threshold),
        "triangle": triangle,
    }
    return activation if callable(activation) else named[activation]


def alone(activation: Activation, threshold: float) -> Activation | None:
    """What gives a cell's response from its own filter's score; None if it takes the others too."""
    if activation == "relu":
        return Above(threshold)
    return activation if activation in ("abs", "linear") or isinstance(activation, Above) else None
