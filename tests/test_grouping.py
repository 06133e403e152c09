import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jfeat
from jfeat import grouping
from jfeat.training.complex_cells import grow_whole

import reference
from support import KEY, normal


def lists(groups):
    return [row[row >= 0].tolist() for row in np.asarray(groups.members)]


def at_angles(degrees):
    return np.stack([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))], axis=1)


def made_of(rows, cells):
    width = max(map(len, rows))
    return grouping.Groups(
        jnp.array([row + [-1] * (width - len(row)) for row in rows]),
        jnp.zeros(len(rows), bool),
        cells,
    )


@given(st.integers(0, 999), st.floats(0.3, 0.9), st.floats(0.6, 2.0), st.booleans())
def test_growth_matches_the_reference(seed, tau, delta, signed):
    filters, seeds = normal(45, 4, seed=seed), np.arange(150) % 45  # more seeds than slots
    found = lists(grouping.grow(filters, seeds, tau=tau, delta=delta, signed=signed))
    assert found[:45] == found[90:135]
    assert found[:8] == [reference.grow(filters, seed, tau, delta, signed) for seed in range(8)]


@given(st.integers(0, 999), st.floats(0.3, 0.9), st.floats(0.6, 1.4), st.booleans())
def test_growth_along_links_is_the_same_unless_it_says_so(seed, tau, delta, signed):
    filters, options = normal(45, 4, seed=seed), {"tau": tau, "delta": delta, "signed": signed}
    seeds, near = np.arange(150) % 45, grouping.neighbours(filters, 6, signed=signed)
    found, expected = (grouping.grow(filters, seeds, near=own, **options) for own in (near, None))
    for own, whole, cut in zip(lists(found), lists(expected), found.truncated, strict=True):
        assert own == (whole[: len(own)] if cut else whole)
        assert len(own) >= 6 or not cut


def test_every_distinct_group_is_kept_once():
    groups = made_of([[5], [1, 0], [2, 1, 0], [0, 1], [0, 1, 2], [3, 4]], 6)
    assert lists(grouping.distinct(groups)) == [[2, 1, 0], [1, 0], [3, 4]]
    assert lists(grouping.distinct(groups, min_size=9)) == [[2, 1, 0]]


def test_links_chain():
    groups = grouping.grow(
        at_angles([0, 20, 40, 90]), np.arange(4), tau=0.2**0.5, delta=1.5, signed=True
    )
    assert list(map(sorted, lists(groups))) == [[0, 1, 2]] * 3 + [[3]]


def test_the_diameter_binds_when_signs_are_ignored():
    filters = at_angles(np.arange(0, 180, 10) * 0.99) * np.where(np.arange(18) % 2, -1, 1)[:, None]
    assert (
        grouping.grow(filters, [0], tau=0.2, delta=1.5, signed=False).sizes[0] == 10
    )  # 89 degrees
    assert grouping.grow(filters, [0], tau=0.2, delta=1.5, signed=True).sizes[0] == 1


def test_groups_do_not_depend_on_the_order_of_filters():
    filters, order = normal(200, 5), np.random.default_rng(0).permutation(200)
    options = {"tau": 0.7, "delta": 1.3, "signed": False}
    shuffled = lists(grouping.grow(filters[order], np.arange(20), **options))
    assert [order[row].tolist() for row in shuffled] == lists(
        grouping.grow(filters, order[:20], **options)
    )


def test_no_width_silently_cuts_a_group():
    filters, options = at_angles(np.arange(4200) / 50), {"tau": 0.1, "delta": 2.0, "signed": True}
    assert grouping.grow(filters, [0], **options, width=10).truncated.all()
    assert not grouping.grow(filters[:10], [0], **options, width=10).truncated.any()
    assert grow_whole(jfeat.make_mesh("1x1"), filters, np.array([0]), **options).sizes[0] == 4200


@pytest.mark.parametrize("signed", [False, True])
def test_tau_is_a_quantile_of_nearest_distances(signed):
    filters = reference.unit(normal(300, 6))
    cosines = filters @ filters.T - np.eye(300)
    nearest = np.sqrt(2 - 2 * (cosines if signed else np.abs(cosines)).max(1))
    found = grouping.derive_tau(filters, quantile=0.3, signed=signed)
    np.testing.assert_allclose(found, np.quantile(nearest, 0.3), rtol=1e-4)


def test_selection_skips_near_copies_and_fills_up_with_unused_cells():
    groups = made_of([[0, 1, 2], [0, 1, 2, 3], [3, 4], [5]], 7)
    chosen = lists(grouping.select(KEY, groups, 4))
    assert chosen[:2] == [[0, 1, 2, 3], [3, 4]]
    assert sorted(chosen[2:]) == [[5], [6]]


def test_the_papers_selection_draws_from_the_largest():
    groups = made_of([list(range(size)) for size in range(2, 30)], 30)
    drawn = {
        int(grouping.select(jax.random.key(i), groups, 1, method="random").sizes[0])
        for i in range(40)
    }
    assert drawn == {26, 27, 28, 29}


def test_pooling_takes_the_largest_member_even_if_negative():
    rows, responses = [[3], [1, 0], list(range(2, 21))], normal(2, 5, 21) - 9
    expected = np.stack([responses[..., row].max(-1) for row in rows], -1)
    np.testing.assert_array_equal(grouping.pool(made_of(rows, 21), responses), expected)


def test_no_square_array_exists_at_the_papers_size():
    filters, seeds = jax.ShapeDtypeStruct((150_000, 512), jnp.float32), jnp.arange(4096)
    compiled = grouping.grow.lower(filters, seeds, tau=1.0, delta=1.5, signed=True).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 150_000**2 / 4


def test_groups_are_the_same_when_jax_is_in_64_bit_mode():
    def members():
        grown = grouping.grow(normal(60, 4), np.arange(60), tau=0.5, delta=1.2, signed=False)
        return np.asarray(grown.members), grouping.select(KEY, grown, 20).members.dtype

    plain = members()
    with jax.enable_x64(True):
        np.testing.assert_equal(members(), plain)


def test_merit_decides_between_overlapping_groups_of_one_size():
    members = np.array([[0, 1, 2, -1], [0, 1, 3, -1], [4, 5, 6, 7]], np.int32)
    groups = grouping.Groups(members, np.zeros(3, bool), 8)
    for best in (0, 1):
        found = grouping.select(KEY, groups, 2, merit=np.eye(3)[best])
        np.testing.assert_array_equal(found.members, members[[2, best]])
