"""The paper's two controls: a supervised linear SVM, and K-means on whole patches."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jfeat import whitening
from jfeat.arrays import matmul
from jfeat.config import Config, LayerConfig
from jfeat.report.probe_set import ProbeSet


@functools.partial(jax.jit, static_argnames="steps")
def linear_svm(x: Array, labels: Array, *, c: float, steps: int = 200) -> tuple[Array, Array]:
    """Weights and bias that minimise |w|^2 / 2 + c * (the sum of squared hinge losses)."""
    signs = jnp.where(labels, 1.0, -1.0)

    def loss(params: tuple[Array, Array]) -> Array:
        w, b = params
        return jnp.square(optax.hinge_loss(matmul(x, w) + b, signs)).mean() + jnp.square(
            w
        ).sum() / (2 * c * len(x))

    solver = optax.lbfgs()

    def step(carry: tuple[Any, Any]) -> tuple[Any, Any]:
        params, state = carry
        value, grad = optax.value_and_grad_from_state(loss)(params, state=state)
        updates, state = solver.update(grad, state, params, value=value, grad=grad, value_fn=loss)
        return optax.apply_updates(params, updates), state

    def unfinished(carry: tuple[Any, Any]) -> Array:
        count, grad = (optax.tree.get(carry[1], name) for name in ("count", "grad"))
        return (count == 0) | ((count < steps) & (optax.tree.norm(grad) > 1e-4))

    params = jnp.zeros(x.shape[1]), jnp.zeros(())
    return jax.lax.while_loop(unfinished, step, (params, solver.init(params)))[0]


def svm_responses(patches: ProbeSet, c: float = 0.01) -> np.ndarray:
    """[n, 1] on the reporting half, from an SVM on the other half's normalised, whitened pixels."""
    (train, labels), (test, _) = patches.half(0), patches.half(1)
    x, held = (
        whitening.normalize(jnp.asarray(a.reshape(len(a), -1)), eps=10.0) for a in (train, test)
    )
    whitener = whitening.fit(whitening.moments(x), eps=0.1)
    w, b = linear_svm(whitening.apply(whitener, x), labels, c=c)
    return np.asarray(matmul(whitening.apply(whitener, held), w) + b)[:, None]


def whole_patch_config(config: Config) -> Config:
    """One layer with the top layer's cells and crops, straight on the pixels of a whole crop."""
    top = config.layers[-1]
    layer = LayerConfig(
        size=config.crop,
        cells=top.cells,
        crops=top.crops,
        activation="linear",
        groups=1,
        min_members=1,
        seeds=1,
    )
    return dataclasses.replace(config, layers=(layer,))
