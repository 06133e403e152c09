"""The steps of `kmeans.fitting`, compiled for a mesh.

Each model shard holds its share of the centroids. Each device tallies its own rows, and the
tallies cross the data axis once in a pass.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jfeat.arrays import ceil_div, psum
from jfeat.kmeans import assignment, fitting, operands, updating
from jfeat.kmeans.bounds import Bounds, Drift, unknown
from jfeat.kmeans.fitting import State, Tally
from jfeat.kmeans.leading import Frame
from jfeat.kmeans.objectives import ORIGIN_SAMPLE
from jfeat.kmeans.plan import Plan, make_plan
from jfeat.parallel import mesh as meshes
from jfeat.parallel.mesh import BY_BOTH, BY_DATA, BY_MODEL, DATA, MODEL, WHOLE, unwrap, wrap

DRIFT: Any = Drift._make([WHOLE, WHOLE, WHOLE, BY_MODEL, WHOLE])
STATE: Any = State._make([BY_MODEL, WHOLE, DRIFT, BY_MODEL, BY_MODEL, PartitionSpec(None, MODEL)])
BOUNDS: Any = Bounds._make([PartitionSpec(None, DATA)] * 2 + [BY_DATA] * 2)


def plan_on(mesh: Mesh, *sizes: Any, **options: Any) -> Plan:
    """`make_plan` for a mesh."""
    data, model = (axis if mesh.shape[axis] > 1 else None for axis in (DATA, MODEL))
    return make_plan(*sizes, shards=mesh.shape[MODEL], data_axis=data, model_axis=model, **options)


class Steps:
    """For centroids of `d` values, padded to divide among the model shards."""

    def __init__(self, mesh: Mesh, plan: Plan, d: int, orient: bool = False) -> None:
        share = ceil_div(plan.k, mesh.shape[MODEL])
        # XLA keeps to 256 bits by default, where AVX-512 reduces a tile up to 1.4 times faster.
        wide = {"xla_cpu_prefer_vector_width": 512} if meshes.is_cpu(mesh) else None

        def step(f: Callable[..., Any], inputs: Any, outputs: Any, **jit: Any) -> Any:
            placed = jax.tree.map(lambda spec: NamedSharding(mesh, spec), outputs)
            return meshes.spread(
                mesh, f, inputs, outputs, out_shardings=placed, compiler_options=wide, **jit
            )

        def begin(centroids: Array, given: Array | Frame) -> State:
            """From a frame, or from a few rows to put an origin amid."""
            if not isinstance(given, Frame):
                given = Frame(assignment.origin_of(given, plan.objective, None))
            return fitting.begin(plan, centroids, given)

        def prepare_rows(frame: Frame, x: Any, weights: Array) -> tuple[Any, ...]:
            return operands.prepare_rows(plan, frame, x, weights)[1:]

        def prepare(state: State) -> Any:
            return wrap(fitting.prepare(plan, state)._replace(centroids=None))  # type: ignore[arg-type]

        def visit(
            state: State, book: Any, rows: operands.Rows, bounds: Bounds, tally: Tally
        ) -> Any:
            book = unwrap(book)._replace(centroids=state.centroids)
            bounds, tally = fitting.visit(plan, state, book, rows, bounds, unwrap(tally))
            return bounds, wrap(tally)

        def advance(
            key: Array | None, number: Array, state: State, tally: Tally, damping: Array
        ) -> Any:
            key = None if key is None else jax.random.fold_in(key, number)
            change, searched = unwrap(tally)
            state, *found = fitting.advance(plan, key, state, change, damping, orient)
            return state, *found, psum(searched, plan.data_axis)

        def nudge(centroids: Array, behind: Array, x: Array, weights: Array) -> Any:
            """Move centroids to the mean of a mini-batch and of the weight `behind` them."""
            part = updating.gathered(plan, centroids, x, weights)
            options: dict[str, Any] = {"objective": plan.objective, "orient": orient}
            return *updating.move(centroids, part, damping=behind, **options), part

        def reseed(key: Array, number: Array, centroids: Array, total: Any) -> Any:
            key, options = jax.random.fold_in(key, number), {"model_axis": plan.model_axis}
            return updating.reseed(
                key, centroids, total, objective=plan.objective, k=plan.k, **options
            )

        self.begin = step(begin, (BY_MODEL, WHOLE), STATE)
        self.unknown = step(functools.partial(unknown, plan), BY_DATA, BOUNDS)
        self.no_tally = step(lambda: wrap(fitting.no_tally(plan, share, d)), (), BY_BOTH)
        self.prepare_rows = step(prepare_rows, (WHOLE, BY_DATA, BY_DATA), BY_DATA)
        self.prepare = step(prepare, (STATE,), BY_MODEL)
        given = STATE, BY_MODEL, BY_DATA, BOUNDS, BY_BOTH
        self.visit = step(visit, given, (BOUNDS, BY_BOTH), donate_argnums=(3, 4))
        self.advance = step(advance, (WHOLE, WHOLE, STATE, BY_BOTH, WHOLE), (STATE, *[WHOLE] * 3))
        self.nudge = step(nudge, (BY_MODEL, BY_MODEL, BY_DATA, BY_DATA), BY_MODEL)
        self.reseed = step(reseed, (WHOLE, WHOLE, BY_MODEL, BY_MODEL), (BY_MODEL, WHOLE))
        self.whole = jax.jit(lambda a: a[: plan.k], out_shardings=NamedSharding(mesh, WHOLE))
        self._centroids = jax.ShapeDtypeStruct(
            (share * mesh.shape[MODEL], d), jnp.float32, sharding=NamedSharding(mesh, BY_MODEL)
        )
        self.plan, self._sample = plan, np.zeros((ORIGIN_SAMPLE, d), np.float32)
        self._compiled: set[Any] = set()

    def _lowered(self, x: Any, weights: Any, frame: Frame | None) -> Iterator[Any]:
        """The steps of a fit to batches like this one."""
        begin = self.begin.lower(self._centroids, frame or self._sample)
        state, no_tally = begin.out_info, self.no_tally.lower()
        prepare, unknown = self.prepare.lower(state), self.unknown.lower(weights)
        prepare_rows = self.prepare_rows.lower(state.frame, x, weights)
        rows, tally = operands.Rows(x, *prepare_rows.out_info), no_tally.out_info
        yield from (begin, prepare, prepare_rows, no_tally, unknown)
        yield self.visit.lower(state, prepare.out_info, rows, unknown.out_info, tally)
        yield self.advance.lower(None, np.int32(0), state, tally, np.float32(0))

    def compile_ahead(self, x: Any, weights: Array, frame: Frame | None) -> None:
        """Tracing and much of compiling use one core, so let them overlap, and a start too."""
        like = tuple(map(jax.typeof, jax.tree.leaves(x)))
        if like not in self._compiled:
            self._compiled.add(like)
            for step in self._lowered(x, weights, frame):
                threading.Thread(target=step.compile).start()


merge = jax.jit(functools.partial(jax.tree.map, jnp.add), donate_argnums=0)
cached = functools.lru_cache(maxsize=64)(Steps)
