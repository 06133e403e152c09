import dataclasses
import json
import shutil
import tarfile

import jax
import numpy as np
import pytest
import safetensors.numpy

import jfeat
from jfeat import InputError, whitening
from jfeat.config import PAPER
from jfeat.runs import model_file
from jfeat.runs.folder import Run
from jfeat.training import features, trainer

import reference
import support
from support import (
    TINY,
    CrashError,
    assert_same,
    crash_after,
    four_devices,
    objectives,
    scenes,
    train,
)


def test_the_run_folder(run):
    assert Run(run).config() == TINY
    assert not (run / "checkpoints").exists()
    first, second = np.reshape(objectives(run), (2, 3))
    assert first[-1] < first[0]
    assert second[-1] < second[0]
    arrays = safetensors.numpy.load_file(run / "model.safetensors")
    np.testing.assert_array_equal(
        arrays["layer2.matrix"], jfeat.load(run).layers[1].whitener.matrix
    )


def test_a_version_1_model_opens(tmp_path):
    arrays = {
        "layer1.mean": np.float32([0, 0, 0, 0]),
        "layer1.matrix": np.eye(4, 2, dtype=np.float32),
        "layer1.inverse": np.eye(2, 4, dtype=np.float32),
        "layer1.filters": np.float32([[1, 0], [0, 1], [-1, 0]]),
        "layer1.members": np.int32([[0, 2], [1, -1]]),
    }
    layer = {"size": 2, "stride": 2, "eps": 0.0, "power": 1.0, "activation": "linear"}
    about = {"version": 1, "crop": 2, "channels": 1, "layers": [layer]}
    safetensors.numpy.save_file(
        arrays, tmp_path / "model.safetensors", {"jfeat": json.dumps(about)}
    )
    assert jfeat.encode(
        jfeat.load(tmp_path), np.uint8([[[0, 0], [2, 2]]]), "complex1"
    ).tolist() == [[1, -1]]
    (tmp_path / "model.safetensors").write_bytes(model_file.pack(arrays, about | {"version": 99}))
    with pytest.raises(InputError, match="upgrade jfeat"):
        jfeat.load(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"junk")
    with pytest.raises(InputError, match="damaged"):
        jfeat.load(tmp_path)


def test_the_cache_changes_no_bit_and_the_seed_changes_them(folder, run):
    for cache_bytes in (0, 1):  # encoded in every pass, and read back from the disk
        assert_same(train(folder, cache_bytes=cache_bytes), jfeat.load(run))
    other = train(folder, dataclasses.replace(TINY, seed=1, layers=TINY.layers[:1]))
    assert not np.allclose(other.layers[0].filters, jfeat.load(run).layers[0].filters)


@pytest.mark.parametrize("checkpoints", [1, 4, 6, 9, 12])
def test_a_resumed_run_equals_an_uninterrupted_one(folder, run, tmp_path, monkeypatch, checkpoints):
    crash_after(monkeypatch, checkpoints)
    with pytest.raises(CrashError):
        train(folder, out=tmp_path)
    assert_same(train(folder, out=tmp_path), jfeat.load(run))
    assert objectives(tmp_path) == objectives(run)


SKIPPING = jfeat.Config(layers=TINY.layers[:1]).with_layer(0, cells=512, iterations=9)


def test_resuming_amid_skipped_rows(folder, tmp_path, monkeypatch, shortcuts):
    config = SKIPPING
    expected = train(folder, config, out=tmp_path / "a")
    assert support.metrics(tmp_path / "a", "kmeans")[7]["searched"] < 0.8
    crash_after(monkeypatch, 2 + 7)
    with pytest.raises(CrashError):
        train(folder, config, out=tmp_path / "b")
    assert_same(train(folder, config, out=tmp_path / "b"), expected)
    lines = [support.metrics(tmp_path / name, "kmeans") for name in "ab"]
    assert [line["searched"] for line in lines[0]] == [line["searched"] for line in lines[1]]


def test_states_too_large_to_save_so_often_are_worked_out_again(
    folder, tmp_path, monkeypatch, shortcuts
):
    def log(self, lines):
        if lines[-1]["stage"] == "start":
            patch.setattr(trainer, "SAVED_A_SECOND", 0)
        return 1 / (lines[-1].get("iteration") != 2)

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Run, "log", log)
        train(folder, SKIPPING, out=tmp_path)
    assert Run(tmp_path).restore()[1].iterations == 0
    assert_same(train(folder, SKIPPING, out=tmp_path), train(folder, SKIPPING))


@four_devices
@pytest.mark.parametrize(
    ("first", "then"), [pytest.param("4x1", "3x1", marks=pytest.mark.slow), ("2x2", "1x1")]
)
def test_a_run_moves_between_meshes(folder, run, tmp_path, monkeypatch, first, then):
    crash_after(monkeypatch, 4)
    with pytest.raises(CrashError):
        train(folder, out=tmp_path, mesh=first)
    train(folder, out=tmp_path, mesh=then)
    np.testing.assert_allclose(objectives(tmp_path)[:3], objectives(run)[:3], rtol=1e-3)
    assert len(objectives(tmp_path)) == 6


@four_devices
def test_crops_do_not_depend_on_the_mesh_and_are_upright(tmp_path):
    ramp = np.repeat(np.arange(0, 240, 2, dtype=np.uint8)[:, None], 50, axis=1)  # taller than wide
    one, three = (
        np.concatenate([c for c, _ in jfeat.Crops([ramp] * 7, mesh=mesh).stream(31, 4)])
        for mesh in ("1x1", "3x1")
    )
    np.testing.assert_array_equal(one, three)
    assert len(np.unique(one, axis=0)) == 31
    assert (one[:, -1].min(axis=1) > one[:, 0].max(axis=1)).all()


def test_another_runs_folder_is_refused_and_left_alone(folder, run, tmp_path):
    out = shutil.copytree(run, tmp_path / "run")
    before = {path: path.read_bytes() for path in out.glob("*.*")}
    with pytest.raises(InputError, match=r"layers\.1\.cells is 20, not 21"):
        train(folder, TINY.with_layer(1, cells=21), out=out)
    with pytest.raises(InputError, match="other images"):
        train(scenes(3), out=out)
    assert_same(train(shutil.copytree(folder, tmp_path / "moved"), out=out), jfeat.load(run))
    assert before == {path: path.read_bytes() for path in out.glob("*.*")}


def test_lower_layers_are_reused_with_a_trace_and_tensorboard(folder, run, tmp_path):
    pytest.importorskip("tensorboardX")
    assert_same(
        train(folder, out=tmp_path, reuse=run, profile=True, tensorboard=True), jfeat.load(run)
    )
    assert {line["layer"] for line in support.metrics(tmp_path, "kmeans")} == {2}
    assert b"simple2 K-means" in next(tmp_path.glob("profile/**/*.xplane.pb")).read_bytes()
    assert any(
        b"layer2/kmeans/objective" in path.read_bytes() for path in tmp_path.glob("tensorboard/*")
    )
    with pytest.raises(InputError, match="differs in cells"):
        train(folder, TINY.with_layer(0, cells=50), reuse=run)


@pytest.mark.slow
def test_three_layers_in_colour_from_small_images(caplog):
    images = np.stack([scenes(30, 12), scenes(30, 12)[::-1], scenes(30, 12)], axis=3)
    small = jfeat.LayerConfig(
        size=2, crops=64, cells=8, groups=4, iterations=1, norm_eps=0.1, tau=0.0
    )
    config = jfeat.Config(
        crop=16,
        colour=True,
        layers=(dataclasses.replace(small, size=4, whiten="zca"), small, small),
    )
    network = train(images, config)
    assert "30 images smaller than a 16-pixel crop, and scaled up" in caplog.text
    assert "complex3: only 0 of 4 groups formed" in caplog.text
    inputs = np.pad(images, ((0, 0), (2, 2), (2, 2), (0, 0)))
    np.testing.assert_allclose(
        jfeat.encode(network, inputs, "complex3"),
        reference.encode(network, inputs)["complex3"],
        atol=1e-3,
    )


def test_compilations_do_not_grow_with_image_sizes(tmp_path, caplog):
    def compilations(count):
        crops = jfeat.Crops(support.write_scenes(tmp_path / str(count), count), mesh="1x1")
        caplog.clear()
        with jax.log_compiles():
            list(crops.stream(400, 50))
        return caplog.text.count("Compiling ")

    assert 1 <= compilations(2) >= compilations(200)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (TINY.with_layer(1, size=5), r"layers\.1: the patch size is 5; choose 1 to 4"),
        (TINY.with_layer(0, groups=49), "choose at most 48"),
        (TINY.with_layer(1, crops=10), "10 rows cannot train 20 cells"),
        (TINY.with_layer(0, whiten_eps=-1), "choose 0 or more"),
        (TINY.with_layer(0, activation="tanh"), "choose from"),
        (TINY.with_layer(0, groups="all"), "needs a fixed input"),
        (TINY.with_layer(1, groups="all", selection="nested"), "and max_members"),
        (TINY.with_layer(1, groups="all", selection="nested", max_members=33), "32 or fewer"),
        (TINY.with_layer(1, min_members=3, max_members=2), "at least min_members, 3"),
        (dataclasses.replace(TINY, crop=97), "larger thumbnail"),
        (PAPER.with_layer(1, cells=50_000_000), "needs at least .* GB on each device"),
    ],
)
def test_settings_that_cannot_work_are_refused_before_any_image_is_read(config, message, tmp_path):
    with pytest.raises(InputError, match=message):
        train("no such source", config, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_sources_with_nothing_to_learn_from(tmp_path, folder):
    (tmp_path / "a.jpg").write_text("text")
    with pytest.raises(InputError, match=r"no image in .* is usable.*a\.jpg"):
        train([folder, tmp_path])
    with pytest.raises(InputError, match="flat"):
        train(np.full((3, 40, 40), 7, np.uint8))


def test_sources_and_runs_in_an_object_store(folder, run, monkeypatch, bucket):
    with (
        bucket.open("gs://bucket/a.tar", "wb") as file,
        tarfile.open(fileobj=file, mode="w") as archive,
    ):
        archive.add(folder, "images")
    crash_after(monkeypatch, 4)
    with pytest.raises(CrashError):
        train("gs://bucket/a.tar", out="gs://bucket/run")
    train("gs://bucket/a.tar", out="gs://bucket/run")
    assert_same(jfeat.load("gs://bucket/run"), jfeat.load(run))
    bucket.put(f"{folder}/", "gs://bucket/loose/", recursive=True)
    bucket.pipe("gs://bucket/loose/a.cr2", b"")
    crops = jfeat.Crops("gs://bucket/loose/")
    assert str(crops.account) == "40 images; 1 file not used (.cr2)"
    assert crops.checksum == jfeat.Crops(folder).checksum


@pytest.mark.parametrize(("eps", "kind"), [(0.1, "bfloat16"), (1e-6, "float32")])
def test_training_rounds_only_products_that_bear_it(eps, kind):

    x = support.normal(2000, 16) * np.float32(0.5) ** np.arange(16, dtype=np.float32)
    x = x @ np.linalg.qr(support.normal(16, 16, seed=1))[0]
    exact = whitening.fit(whitening.moments(x), eps=eps)
    quick = features.rounded(jfeat.Network(), exact)[1]
    assert quick.matrix.dtype.name == kind
    expected = (x - np.asarray(exact.mean, np.float64)) @ np.asarray(exact.matrix, np.float64)
    assert np.linalg.norm(whitening.apply(quick, x) - expected) < 0.01 * np.linalg.norm(expected)


def test_rows_from_rounded_products_stay_within_a_percent(folder, run, monkeypatch):
    network, crops = jfeat.load(run), jfeat.Crops(folder, mesh="1x1")
    top, found = network.layers[1], []
    monkeypatch.setattr(features, "has_bfloat16", lambda: True)
    for least in (0, np.inf):
        monkeypatch.setattr(features, "WORTH_ROUNDING", least)
        rows = features.Features(crops, network.lowest(1), top.field, 500, top.whitener)
        found.append(np.asarray(rows.batch(0)[0][:500], np.float32))
    assert 0 < np.linalg.norm(found[0] - found[1]) < 0.01 * np.linalg.norm(found[1])
