"""The stages around K-means give one device's results on meshes whose sizes do not divide."""

import numpy as np
import pytest

import jfeat
from jfeat import grouping, metrics
from jfeat.inference import cells, encoding
from jfeat.report import probe
from jfeat.training import complex_cells, layers

import support
from support import four_devices, normal

pytestmark = [four_devices, pytest.mark.parametrize("shape", ["2x2", "1x3", "3x1"])]


def images(n):
    return np.random.default_rng(0).integers(256, size=(n, 32, 32), dtype=np.uint8)


@pytest.mark.parametrize(("signed", "tau"), [(False, 0.45), (True, 1.5)])
def test_grouping(shape, signed, tau):
    filters, seeds, mesh = normal(101, 4), np.arange(0, 101, 2), jfeat.make_mesh(shape)
    found = complex_cells.grow_whole(mesh, filters, seeds, tau, 1.6, signed)
    expected = grouping.trim(grouping.grow(filters, seeds, tau=tau, delta=1.6, signed=signed))
    assert expected.sizes.max() > 10
    np.testing.assert_array_equal(found.members, expected.members)
    assert complex_cells.derive_tau(mesh, filters, 0.7, signed) == pytest.approx(
        float(grouping.derive_tau(filters, quantile=0.7, signed=signed)), rel=1e-4
    )


def test_grouping_along_links(shape, monkeypatch):
    monkeypatch.setattr(complex_cells, "WORTHWHILE", 0)
    monkeypatch.setattr(complex_cells, "NEIGHBOURS", 6)
    apply, calls = complex_cells._apply, []
    monkeypatch.setattr(
        complex_cells,
        "_apply",
        lambda *a, **k: calls.append((len(a[3]), bool(k["near"]))) or apply(*a, **k),
    )
    filters, seeds = normal(101, 4), np.arange(101)
    found = complex_cells.grow_whole(jfeat.make_mesh(shape), filters, seeds, 0.45, 1.1, False)
    expected = grouping.trim(grouping.grow(filters, seeds, tau=0.45, delta=1.1, signed=False))
    np.testing.assert_array_equal(found.members, expected.members)
    assert calls == [(101, True), (calls[1][0], False)]
    assert calls[1][0] < 50


def test_nested_groups_are_every_stage_of_every_growth(shape, monkeypatch):
    monkeypatch.setattr(complex_cells, "WORTHWHILE", 0)
    filters, limits = normal(101, 4), {"min_members": 3, "max_members": 5}
    config = jfeat.LayerConfig(tau=0.5, delta=1.1, groups="all", selection="nested", **limits)
    found, _ = complex_cells.fit_groups(support.KEY, jfeat.make_mesh(shape), filters, config, "")
    whole = grouping.grow(filters, np.arange(101), tau=0.5, delta=1.1, signed=False)
    grown = [row[row >= 0].tolist() for row in np.asarray(whole.members)]
    expected = {frozenset(own[:n]) for own in grown for n in (3, 4, 5) if n <= len(own)}
    assert whole.sizes.max() > 5
    assert len(found.members) == len(expected) > 50
    assert {frozenset(row[row >= 0].tolist()) for row in found.members} == expected


def test_moments(shape, folder):
    def mean_and_spread(mesh):
        crops = jfeat.Crops(folder, support.TINY, mesh)
        found = layers.fit_whitener(crops, jfeat.Network(), support.TINY.layers[0])
        return np.vstack([found.mean, found.inverse.T @ found.inverse])

    np.testing.assert_allclose(mean_and_spread(shape), mean_and_spread("1x1"), atol=1e-4)


@pytest.mark.parametrize("name", ["complex1", "simple2", "complex2"])
def test_encoding_and_probing(shape, run, name):
    network, x, mesh = jfeat.load(run), images(101), jfeat.make_mesh(shape)
    expected = np.asarray(jfeat.encode(network, x, name))
    found = np.concatenate(list(encoding.encoded(mesh, network, name, x, np.arange(101))))
    np.testing.assert_allclose(found, expected, atol=1e-3)

    members, labels = cells.members_of(network, name), np.arange(101) % 3 == 0
    layer, seen = network.layers[int(name[-1]) - 1], encoding.seen_by(network, name, x, mesh)
    scores = probe._score_all(layer, seen, labels, members, mesh, lambda count: None)
    responses = expected.reshape(101, -1, len(members)).max(axis=1)
    np.testing.assert_allclose(scores, metrics.average_precision(responses, labels), atol=2e-3)


def test_a_device_holds_only_its_share_of_the_filters(shape, run):
    network, mesh = jfeat.load(run), jfeat.make_mesh(shape)
    top = network.layers[1]
    shared = cells.share_out(mesh, top, cells.members_of(network, "simple2"))
    held = {shard.data.shape[1] for shard in shared.filters.addressable_shards}
    assert held == {-(-len(top.filters) // mesh.shape["model"])}
