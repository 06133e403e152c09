"""A linear classifier: one squared-hinge SVM for each class, on standardised features.

For signs y of ±1 it minimises  mean(max(0, 1 - y (x w + b))²) + penalty |w|² / 2  by L-BFGS.
Rows are read only through two products, so they may be streamed. Their margins are kept, so the
best step along a direction takes no pass over them. A sample of rows whitens the leading
directions, without which correlated features would need ten times the steps.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jfeat import arrays
from jfeat.arrays import any_sharding, matmul
from jfeat.errors import require

HELD_OUT = 0.1  # the share of the rows that chooses the penalty
PENALTIES = 14  # tried at most, each a third of the one before
STEPS = 200  # for one penalty, at most
TOLERANCE = 3e-5  # a step that gains less than this share of the objective is the last
TRIAL_TOLERANCE = 3e-4  # and while a penalty is only tried
SAMPLE = 1024  # rows


class Readout(NamedTuple):
    weights: Array  # [d, classes], on features as they were given
    bias: Array  # [classes]


class Info(NamedTuple):
    penalty: Array  # the one that was chosen
    held_out: Array  # its accuracy on the held-out rows, before those joined the others
    steps: Array  # in all; each read the rows twice


class Products(NamedTuple):
    """How to read rows x [n, d]. Each function takes an origin [d] first."""

    times: Callable[[Array, Array], Array]  # w [d, c] -> (x - origin) w
    sums: Callable[..., Array]  # r [n, c], power= -> r' (x - origin) ** power, which is [c, d]


def times(x: Array, origin: Array, w: Array) -> Array:
    return matmul(x.astype(jnp.float32) - origin[None], w)


def sums(x: Array, origin: Array, r: Array, *, power: int = 1) -> Array:
    r = lax.optimization_barrier(r.T)  # or XLA's CPU product is many times slower
    return matmul(r, (x.astype(jnp.float32) - origin[None]) ** power)


class _Frame(NamedTuple):
    mean: Array  # [d]
    gain: Array  # [d]: makes a feature's variance 1, or 0 if it is constant
    axes: Array  # [r, d]: the leading principal directions of standardised rows
    variances: Array  # [r]
    rest: Array  # []: about the variance in any other direction


@jax.jit
def _frame(mean: Array, variance: Array, sample: Array) -> _Frame:
    varies = variance > jnp.square(1e-6 * mean) + 1e-30
    gain = jnp.where(varies, lax.rsqrt(variance), 0)
    z = (sample - mean[None]) * gain[None] / len(sample) ** 0.5
    with jax.default_matmul_precision("float32"):
        variances, mixes = jnp.linalg.eigh(matmul(z, z.T))
    count = min(max(len(z) // 2, 1), z.shape[1])
    rest = jnp.maximum(variances[-count], 1e-4 * variances[-1]) + 1e-6
    variances = jnp.maximum(variances[-count:], rest)
    axes = matmul(mixes[:, -count:].T, z) * lax.rsqrt(variances)[:, None]
    return _Frame(mean, gain, axes, variances, rest)


def _whiten(frame: _Frame, penalty: Array, v: Array) -> Array:
    """v [c, d + 1] times about the inverse square root of the curvature. The bias is last."""
    other = lax.rsqrt(frame.rest + penalty)
    along = matmul(v[:, :-1], frame.axes.T) * (lax.rsqrt(frame.variances + penalty) - other)[None]
    return jnp.concatenate([other * v[:, :-1] + matmul(along, frame.axes), v[:, -1:]], axis=1)


class _Fit(NamedTuple):
    w: Array  # [classes, d + 1], on standardised features
    margins: Array  # [n, classes]
    steps: Array


class _Problem(NamedTuple):
    signs: Array  # [n, classes]
    shares: Array  # [n, 1]: each row's part in the mean
    penalty: Array


def _slack(problem: _Problem, margins: Array) -> Array:
    return optax.hinge_loss(margins, problem.signs)


def _loss(problem: _Problem, margins: Array) -> Array:
    return jnp.sum(problem.shares * jnp.square(_slack(problem, margins)))


@jax.jit
def _pull(problem: _Problem, margins: Array) -> Array:
    """The loss's gradient in the margins."""
    return -2 * problem.shares * problem.signs * _slack(problem, margins)


_LBFGS = optax.scale_by_lbfgs()


@jax.jit
def _direction(
    frame: _Frame, problem: _Problem, w: Array, pull: Array, summed: Array, memory: Any
) -> tuple[Array, Array, Any]:
    """A way down in whitened and in standardised terms, from the `sums` of `_pull`."""
    gradient = summed * frame.gain[None] + problem.penalty * w[:, :-1]
    gradient = jnp.concatenate([gradient, pull.sum(axis=0)[:, None]], axis=1)
    place, state = memory
    up, state = _LBFGS.update(_whiten(frame, problem.penalty, gradient), state, place)
    return -up, -_whiten(frame, problem.penalty, up), state


@jax.jit
def _advance(problem: _Problem, fit: _Fit, way: Array, moves: Array) -> tuple[_Fit, Array, Array]:
    """The best fit along `way`, the step's length, and the share of the objective that it gains."""
    moves = moves + way[None, :, -1]
    w, v = fit.w[:, :-1], way[:, :-1]
    ww, wv, vv = (problem.penalty * jnp.sum(a * b) for a, b in ((w, w), (w, v), (v, v)))

    def objective(t: Array) -> Array:
        return _loss(problem, fit.margins + t * moves) + ww / 2 + t * wv + t * t * vv / 2

    def newton(t: Array, _: None) -> tuple[Array, None]:
        pull = _pull(problem, fit.margins + t * moves)
        curvature = 2 * jnp.sum(problem.shares * (pull != 0) * moves * moves) + vv
        return t - (jnp.sum(pull * moves) + wv + t * vv) / jnp.maximum(curvature, 1e-30), None

    zero = jnp.zeros_like(moves, shape=())
    t = lax.scan(newton, zero, length=6)[0]
    gain = 1 - objective(t) / objective(zero)
    t = jnp.where(gain > 0, t, 0)
    return _Fit(fit.w + t * way, fit.margins + t * moves, fit.steps + 1), t, gain


def _solve(
    rows: Products, frame: _Frame, problem: _Problem, fit: _Fit, tolerance: float, loop: Any
) -> _Fit:
    last = fit.steps + STEPS

    def step(carry: tuple[_Fit, Any, Array]) -> tuple[_Fit, Any, Array]:
        fit, memory, _ = carry
        pull = _pull(problem, fit.margins)
        summed = rows.sums(frame.mean, pull)
        whitened, way, state = _direction(frame, problem, fit.w, pull, summed, memory)
        moves = rows.times(frame.mean, (way[:, :-1] * frame.gain[None]).T)
        fit, t, gain = _advance(problem, fit, way, moves)
        return fit, (memory[0] + t * whitened, state), gain

    start = fit, (jnp.zeros_like(fit.w), _LBFGS.init(fit.w)), jnp.float32(1)
    return loop(lambda carry: (carry[2] > tolerance) & (carry[0].steps < last), step, start)[0]


class _Trial(NamedTuple):
    fit: _Fit
    penalty: Array
    loss: Array  # on the held-out rows


def fit_by(
    key: Array,
    rows: Products,
    sample: Array,
    labels: Array,
    *,
    classes: int,
    penalty: float | None = None,
    loop: Callable[..., Any] = arrays.loop,
) -> tuple[Readout, Info]:
    """`fit`, for rows behind `Products`, of which `sample` holds some at random.

    `loop` has the meaning of `lax.while_loop`; one in Python lets the products do I/O.
    """
    n, d = len(labels), sample.shape[1]
    each = jnp.full((n, 1), 1 / n, jnp.float32)
    rough = sample.mean(axis=0)
    mean = rough + rows.sums(rough, each)[0]
    frame = _frame(mean, rows.sums(mean, each, power=2)[0], sample)
    signs = 2 * jax.nn.one_hot(labels, classes, dtype=jnp.float32) - 1
    zeros = functools.partial(jnp.zeros, dtype=jnp.float32)
    fit = _Fit(zeros((classes, d + 1)), zeros((n, classes)), jnp.int32(0))

    # Every tenth row, in the order of the classes, so that each class gives its share.
    order = jax.random.permutation(key, n)
    every = min(round(1 / HELD_OUT), n)
    order = order[jnp.argsort(labels[order], stable=True)][every // 2 :: every]
    held = zeros((n, 1)).at[order].set(1)

    def next_trial(trials: tuple[_Trial, _Trial]) -> tuple[_Trial, _Trial]:
        weaker = trials[1].penalty / 3
        problem = _Problem(signs, (1 - held) / (n - len(order)), weaker)
        fit = _solve(rows, frame, problem, trials[1].fit, TRIAL_TOLERANCE, loop)
        return trials[1], _Trial(fit, weaker, _loss(_Problem(signs, held, weaker), fit.margins))

    def improving(trials: tuple[_Trial, _Trial]) -> Array:
        before, now = trials
        return (now.loss <= 0.998 * before.loss) & (now.penalty > strongest / 3**PENALTIES)

    chosen, accuracy = jnp.float32(penalty or 0), jnp.float32(jnp.nan)
    if penalty is None:
        strongest = jnp.float32(100 * d / n)  # at which rows weigh little beside the penalty
        start = _Trial(fit, strongest, jnp.float32(jnp.inf))
        before, now = loop(improving, next_trial, (start, start))
        best = jax.tree.map(functools.partial(jnp.where, now.loss < before.loss), now, before)
        fit, chosen = best.fit._replace(steps=now.fit.steps), best.penalty
        accuracy = jnp.mean(fit.margins[order].argmax(axis=1) == labels[order], dtype=jnp.float32)
    fit = _solve(rows, frame, _Problem(signs, each, chosen), fit, TOLERANCE, loop)
    weights = (fit.w[:, :-1] * frame.gain[None]).T
    return Readout(weights, fit.w[:, -1] - matmul(mean, weights)), Info(chosen, accuracy, fit.steps)


def check(shape: tuple[int, ...], labels: Any, classes: int, penalty: float | None) -> None:
    require(
        len(shape) == 2 and labels.shape == shape[:1] and shape[0] > 1,
        f"the rows are {shape} and the labels {labels.shape}; give [n, d] and [n], with n above 1",
    )
    require(labels.dtype.kind in "iub", f"the labels are {labels.dtype}; number the classes from 0")
    require(penalty is None or penalty > 0, f"the penalty is {penalty}; give a positive one")
    if not isinstance(labels, jax.core.Tracer):
        with jax.ensure_compile_time_eval():
            low, high = int(labels.min()), int(labels.max())
        require(
            0 <= low <= high < classes,
            f"the labels run from {low} to {high}; number {classes} classes from 0",
        )


@any_sharding
@functools.partial(jax.jit, static_argnames=("classes", "penalty"))
def _fit(key: Array, x: Array, labels: Array, classes: int, penalty: float | None) -> Any:
    sample_key, key = jax.random.split(key)
    sample = jax.random.choice(sample_key, x, (min(SAMPLE, len(x)),), replace=False)
    rows = Products(functools.partial(times, x), functools.partial(sums, x))
    labels, sample = labels.astype(jnp.int32), sample.astype(jnp.float32)
    return fit_by(key, rows, sample, labels, classes=classes, penalty=penalty)


def fit(
    key: Array, x: Any, labels: Any, *, classes: int, penalty: float | None = None
) -> tuple[Readout, Info]:
    """Learn to tell the `labels` [n], from 0 to `classes - 1`, of rows [n, d].

    Unless a `penalty` is given, it falls until a tenth of the rows, held out, stop gaining. All
    rows then make the final fit. `jfeat.fit_readout` does this for rows of any size.

    >>> x, labels = jnp.arange(40.0)[:, None], jnp.arange(40) // 20
    >>> found, _ = fit(jax.random.key(0), x, labels, classes=2)
    >>> scores(found, jnp.array([[5.0], [30.0]])).argmax(axis=1).tolist()
    [0, 1]
    """
    check(x.shape, labels, classes, penalty)
    return _fit(key, x, labels, classes, penalty)


def scores(readout: Readout, x: Any) -> Array:
    """[n, classes]. The highest is the predicted class."""
    return matmul(jnp.asarray(x, jnp.float32), readout.weights) + readout.bias[None]
