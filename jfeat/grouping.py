"""Complex cells: single-link groups of filters, and max pooling over them (section 2.2)."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jfeat import kmeans, linkage
from jfeat.arrays import (
    axis_size,
    even_tile,
    map_tiles,
    pmax,
    shard_start,
    take_rows,
    unit,
    varying_like,
)
from jfeat.devices import on_cpu
from jfeat.errors import require
from jfeat.kernels import portable
from jfeat.linkage import Neighbours

Selection = Literal["distinct", "random"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Groups:
    members: Array  # [groups, width] int32 in order of joining, then -1
    truncated: Array  # [groups] bool: the group ran out of width before it had finished
    cells: int = dataclasses.field(metadata={"static": True})  # how many filters there are

    @property
    def sizes(self) -> Array:
        return (self.members >= 0).sum(axis=-1)


@functools.partial(jax.jit, static_argnames=("signed", "model_axis", "cells"))
def nearest_distances(
    filters: Array,
    of: Array,
    *,
    signed: bool,
    model_axis: str | None = None,
    cells: int | None = None,
) -> Array:
    """The distance from each of the filters numbered `of` to its nearest other. See `grow`."""
    filters = unit(jnp.asarray(filters, jnp.float32))
    numbers = jnp.arange(len(filters))[:, None] + shard_start(len(filters), model_axis)
    real = numbers < (cells or len(filters) * axis_size(model_axis))

    def in_tile(of: Array) -> Array:
        cosines = portable.product(filters, take_rows(filters, of, model_axis))
        cosines = cosines if signed else jnp.abs(cosines)
        return pmax(jnp.where(real & (numbers != of[None]), cosines, -1).max(axis=0), model_axis)

    return jnp.sqrt(jnp.maximum(2 - 2 * map_tiles(in_tile, of, 256), 0))


def tau_sample(k: int) -> np.ndarray:
    """The filters that τ is judged from: at most 8,192, evenly spaced."""
    return np.linspace(0, k - 1, min(k, 8192)).round().astype(np.int32)


def derive_tau(filters: Array, *, quantile: float = 0.5, signed: bool) -> Array:
    """A link length τ: a quantile of nearest-neighbour distances."""
    distances = nearest_distances(filters, tau_sample(len(filters)), signed=signed)
    return jnp.quantile(distances, quantile)


def neighbours(filters: Array, m: int, *, signed: bool) -> Neighbours:
    """Each filter's `m` nearest, itself included, for `grow`."""
    filters = unit(jnp.asarray(filters, jnp.float32))
    found = kmeans.top(filters, filters, m, objective="spherical" if signed else "gain-shape")
    return Neighbours(found.labels, found.scores)


@functools.partial(jax.jit, static_argnames=("signed", "width", "model_axis", "cells"))
def grow(
    filters: Array,
    seeds: Array,
    *,
    tau: Array | float,
    delta: Array | float,
    signed: bool,
    width: int | None = None,
    near: Neighbours | None = None,
    model_axis: str | None = None,
    cells: int | None = None,
) -> Groups:
    """Grow a group of `filters` [k, d] from each of the indices `seeds`.

    The filter nearest to any member joins, while it is closer than `tau`. Growth stops before
    one that would make the group's diameter exceed `delta`. Distances are between filters of
    length 1. Unless `signed`, a filter joins with the sign that is nearer to the member that
    it links to, and the diameter is measured with those signs.

    Shapes are static, so the result has room for `width` members: all k, if that takes under
    256 MB. A group that needs more is marked `truncated`. Filters may be sharded over
    `model_axis`; if they were padded to divide, `cells` says how many are real.

    Each member costs a product with all k filters. Given their `neighbours` as `near`, it costs
    a look at the group's links instead, and the groups are the same. One that holds all of a
    member's neighbours, and might go on beyond them, is then marked `truncated` too.

    >>> angles = jnp.radians(jnp.array([0.0, 20.0, 40.0, 90.0]))
    >>> filters = jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=1)
    >>> grow(filters, jnp.array([0, 3]), tau=0.45, delta=1.5, signed=True).members.tolist()
    [[0, 1, 2, -1], [3, -1, -1, -1]]
    """
    seeds, filters = jnp.asarray(seeds, jnp.int32), unit(jnp.asarray(filters, jnp.float32))
    count, k = len(seeds), cells or len(filters) * axis_size(model_axis)
    require(count and seeds.ndim == 1, f"seeds has shape {seeds.shape}; give a vector of indices")
    require(not near or len(near.cells) == k, f"near must list the neighbours of all {k} filters")
    width = min(k, width or max(2**26 // count, 1))
    how: dict[str, Any] = {"tau": tau, "delta": delta, "signed": signed, "width": width}
    return Groups(*linkage.grow(filters, seeds, near, k=k, axis=model_axis, **how), k)


def trim(groups: Groups) -> Groups:
    """Drop the columns that no group uses. The shape depends on the values, so not under `jit`."""
    return dataclasses.replace(groups, members=groups.members[:, : max(int(groups.sizes.max()), 1)])


def nested(groups: Groups) -> Groups:
    """Each group as it was after 1, 2, ... members had joined: `width` entries for each.

    Links are shortest where filters are dense, so a rare pattern's group soon runs into common
    ones, at a diameter that differs from group to group. One of these ends just before that.

    >>> nested(Groups(jnp.array([[4, 2, 7]]), jnp.array([False]), 9)).members.tolist()
    [[4, -1, -1], [4, 2, -1], [4, 2, 7]]
    """
    width = groups.members.shape[1]
    members = jnp.where(jnp.tri(width, dtype=bool)[None], groups.members[:, None], -1)
    return Groups(members.reshape(-1, width), jnp.zeros(members[..., 0].size, bool), groups.cells)


def distinct(groups: Groups, *, min_size: int = 2) -> Groups:
    """Every set of `min_size` or more cells that some group holds, once, from the largest down.

    If there is none, the largest stand in. The shape depends on the values, so not under `jit`.
    """
    members = np.asarray(trim(groups).members)
    sizes = (members >= 0).sum(axis=1)
    first = {}
    for index in np.flatnonzero(sizes >= min(min_size, sizes.max()))[::-1]:
        first[np.sort(members[index, : sizes[index]]).tobytes()] = index
    kept = np.sort(list(first.values()))
    kept = kept[np.argsort(-sizes[kept], kind="stable")]
    return Groups(members[kept], np.asarray(groups.truncated)[kept], groups.cells)


@functools.partial(jax.jit, static_argnames=("count", "method"))
def select(
    key: Array,
    groups: Groups,
    count: int,
    *,
    method: Selection = "distinct",
    min_size: int = 2,
    overlap: float = 0.5,
    merit: Array | None = None,
) -> Groups:
    """Choose `count` groups that have `min_size` members or more.

    "distinct" goes from the largest down, and skips a group that shares more than `overlap`
    of its members with one already kept. "random" is the paper's: a random subset of the
    `4 * count` largest. If too few qualify, single filters fill up, unused ones first.
    Groups of one size come in order of their `merit` [groups], or else at random.
    """
    require(
        method in ("distinct", "random"), f"method is {method!r}; choose 'distinct' or 'random'"
    )
    (seeds, width), k = groups.members.shape, groups.cells
    require(1 <= count <= k, f"{count} groups of {k} filters cannot work; choose 1 to {k}")
    sizes, keys = groups.sizes, jax.random.split(key, 3)
    order = jax.random.permutation(keys[0], jnp.arange(seeds, dtype=jnp.int32))
    if merit is not None:
        order = order[jnp.argsort(-merit[order], stable=True)]
    order = order[jnp.argsort(-sizes[order], stable=True)]
    if method == "random":
        order = jax.random.permutation(keys[1], order[: 4 * count])
    members = jnp.where(groups.members < 0, k, groups.members)
    block = min(width, 32)

    def consider(
        state: tuple[Array, Array, Array], group: Array
    ) -> tuple[tuple[Array, Array, Array], None]:
        chosen, kept, within = state  # within[cell, j]: whether kept group j holds the cell

        def count_shared(i: Array, shared: Array) -> Array:
            cells = members.at[group, i * block + jnp.arange(block)].get(mode="fill", fill_value=k)
            held = within.at[cells].get(mode="fill", fill_value=False)
            return shared + held.sum(axis=0, dtype=jnp.int32)

        keep = (sizes[group] >= min_size) & (kept < count)
        if method == "distinct":
            blocks = jnp.where(keep, -(-sizes[group] // block), 0)
            shared = lax.fori_loop(0, blocks, count_shared, jnp.zeros_like(chosen))
            keep &= shared.max().astype(jnp.float32) <= overlap * sizes[group].astype(jnp.float32)
        slot = jnp.where(keep, kept, count)
        within = within.at[members[group], slot].set(True, mode="drop")
        return (
            chosen.at[slot].set(group, mode="drop"),
            kept + keep.astype(jnp.int32),
            within,
        ), None

    start = (jnp.zeros(count, jnp.int32), jnp.int32(0), jnp.zeros((k, count), bool))
    (chosen, kept, within), _ = lax.scan(consider, varying_like(start, order, members), order)
    spare = jax.random.permutation(keys[2], jnp.arange(k, dtype=jnp.int32))
    spare = spare[jnp.argsort(within.any(axis=1)[spare], stable=True)]
    slots = jnp.arange(count)
    singles = (
        jnp.full((count, width), -1, jnp.int32).at[:, 0].set(spare[jnp.maximum(slots - kept, 0)])
    )
    real = slots < kept
    return Groups(
        jnp.where(real[:, None], groups.members[chosen], singles),
        real & groups.truncated[chosen],
        k,
    )


def pooled(members: Array, respond: Callable[[Array], Array], at_once: int = 1) -> Array:
    """Each group's largest response, if `respond` takes a cell of each: [groups] -> [groups, ...].

    It asks about `at_once` members of each group in a step, and stops when all groups have ended.
    """
    block = even_tile(members.shape[1], at_once)
    members = jnp.pad(members, ((0, 0), (0, -members.shape[1] % block)), constant_values=-1)

    def of_block(block: Array) -> Array:
        cells = jnp.where(block < 0, members[None, :, 0], block)
        return functools.reduce(jnp.maximum, map(respond, cells))

    def widen(best: Array, block: Array) -> tuple[Array, None]:
        wider = lambda: jnp.maximum(best, of_block(block))  # noqa: E731
        return lax.cond((block[0] >= 0).any(), wider, lambda: best), None

    blocks = members.T.reshape(-1, block, len(members))
    return lax.scan(widen, of_block(blocks[0]), blocks[1:])[0]


def pool_rows(
    members: Array, responses: Array, activate: Callable[[Array], Array] = lambda a: a
) -> Array:
    """`pool` of `activate(responses)` with cells first, so that each lookup is a whole row.

    [k, n] -> [groups, n]. Groups come in order of size, so a few at a time waste few lookups.
    """

    def respond(cells: Array) -> Array:
        return activate(responses.at[cells].get(mode="promise_in_bounds"))

    most = max(len(members) // 8, 16) if on_cpu() else len(members)
    return map_tiles(lambda some: pooled(some, respond, 8), members, most)


@jax.jit
def pool(groups: Groups, responses: Array) -> Array:
    """Each group's largest response: [..., k] -> [..., groups]."""
    *batch, k = responses.shape
    require(
        k == groups.cells,
        f"there are {k} responses to pool, but {groups.cells} filters were grouped",
    )
    return pool_rows(groups.members, responses.reshape(-1, k).T).T.reshape(
        *batch, len(groups.members)
    )
