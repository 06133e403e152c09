"""What surrounds a fit: starts, restarts, resuming, and rows in any form."""

import json
import os
import signal
import time

import jax
import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
import scipy.sparse

import jfeat
from jfeat import InputError, kmeans
from jfeat.clustering import files, folder, starts
from jfeat.data import copies
from jfeat.data.matrices import ArrayFile, parts_of
from jfeat.data.rows import rows_of

import reference
from support import JFEAT, KEY, CrashError, finish, four_devices, normal, start

X = normal(700, 6)


def fit(x=X, k=9, key=KEY, **options):
    return jfeat.fit_kmeans(key, x, k, **{"objective": "euclidean", "mesh": "1x1"} | options)


@pytest.mark.parametrize("mesh", ["1x1", pytest.param("2x2", marks=four_devices)])
def test_a_coreset_has_the_far_and_the_heavy_rows_and_stands_for_all(mesh):
    x, weights = normal(20_001, 3), np.ones(20_001)
    x[[5, 20_000]], weights[[77, 9000]], weights[100:200] = 60, 300, 0
    rows = rows_of(x, weights, jfeat.make_mesh(mesh))
    found, own = starts.coreset(np.random.default_rng(0), rows, 1000, "euclidean")
    at = (found[:, None] == x[None]).all(2).argmax(1)
    assert len(at) == 1000
    assert {77, 9000} <= set(at)
    assert (at == 5).sum() == 2
    assert weights[at].all()
    losses = reference.losses(normal(4, 3, seed=1), x, "euclidean")
    assert np.average(losses[at], weights=own) == pytest.approx(
        np.average(losses, weights=weights), rel=0.1
    )


def test_restarts_keep_the_best_and_a_fit_says_whether_it_converged():
    keys = [KEY, *(jax.random.fold_in(KEY, i) for i in (1, 2, 3))]
    alone = [fit(key=key).objective[-1] for key in keys]
    assert np.argmin(alone) > 0
    assert fit(restarts=4).objective[-1] == min(alone)
    assert not fit(iterations=3).converged
    assert fit(iterations=100).converged


def crash_at(monkeypatch, count, then=None):
    note, left = folder.FitFolder.note, iter(range(count - 1))
    monkeypatch.setattr(folder, "PAUSE", 0)
    monkeypatch.setattr(folder, "COST", 1e9)

    def counted(*arguments):
        last = next(left, None) is None
        if last:
            monkeypatch.setattr(folder.FitFolder, "note", note)
            monkeypatch.setattr(folder, "PAUSE", 1e9)
        if last and then:
            then()
        note(*arguments)
        if last:
            raise CrashError

    monkeypatch.setattr(folder.FitFolder, "note", counted)


@pytest.mark.parametrize("then", ["1x1", pytest.param("2x2", marks=four_devices)])
def test_a_fit_resumes_amid_its_restarts(then, tmp_path, monkeypatch):
    options = {"restarts": 2, "iterations": 4, "out": tmp_path}
    whole = fit(restarts=2, iterations=4)
    crash_at(monkeypatch, 5)
    with pytest.raises(CrashError):
        fit(**options)
    for change, message in [({"k": 8}, "k is 9, not 8"), ({"x": X + 1}, "its rows differ")]:
        with pytest.raises(InputError, match=message):
            fit(**options | change)
    monkeypatch.delattr(jfeat.clustering.fit, "seed")
    found = fit(**options, mesh=then)
    np.testing.assert_allclose(found.objective, whole.objective, rtol=1e-5)
    np.testing.assert_allclose(np.load(tmp_path / "centroids.npy"), whole.centroids, atol=1e-5)
    assert sorted(os.listdir(tmp_path)) == ["centroids.npy", "fit.json", "objective.npy"]
    assert json.loads((tmp_path / "fit.json").read_text())["settings"]["restarts"] == 2


def test_sigterm_stops_at_a_checkpoint(tmp_path, monkeypatch):
    crash_at(monkeypatch, 1, lambda: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        fit(out=tmp_path)
    assert (tmp_path / folder.CHECKPOINTS / "latest.json").exists()
    np.testing.assert_array_equal(fit(out=tmp_path).centroids, fit().centroids)


class Tensor:
    """What jfeat uses of a torch tensor that has a gradient."""

    dtype, ndim = "torch.float32", 2

    def detach(self):
        return self

    def cpu(self):
        return X


@pytest.mark.slow
def test_the_command_goes_on_after_kill_9(tmp_path):
    np.save(tmp_path / "x.npy", normal(200_000, 8))
    command = *JFEAT, "kmeans", tmp_path / "x.npy", "--k", 20, "--objective", "euclidean"
    command += "--iterations", 60, "--out"
    process = start(*command, tmp_path / "killed")
    while not (tmp_path / "killed/fit-checkpoints/latest.json").exists():
        assert process.poll() is None
        time.sleep(0.01)
    process.kill()
    finish(process, None)
    assert "another fit: iterations" in finish(
        start(*command, tmp_path / "killed", "--iterations=9"), 2
    )
    for name in ("killed", "whole"):
        finish(start(*command, tmp_path / name))
    found, expected = (np.load(tmp_path / name / "centroids.npy") for name in ("killed", "whole"))
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_rows_in_every_form(tmp_path):
    x = X.astype(ml_dtypes.bfloat16).astype(np.float32)
    np.save(tmp_path / "a#1.npy", x[:, None])
    np.savez_compressed(tmp_path / "b.npz", ids=np.arange(700), x=x)
    safetensors.numpy.save_file({"ids": X, "x": x.astype(ml_dtypes.bfloat16)}, tmp_path / "c")
    fixed = pa.FixedSizeListArray.from_arrays(x.ravel(), 6)
    pq.write_table(pa.table({"text": ["a"] * 700, "x": fixed}), tmp_path / "d", row_group_size=99)
    pq.write_table(pa.table({"x": list(x), "y": list(X)}), tmp_path / "e.parquet")
    column = np.empty(700, object)
    column[:] = list(x)
    forms = [f"{tmp_path}/{name}" for name in ("a#1.npy", "b.npz#x", "c#x", "d", "e.parquet#x")]
    for form in [*forms, x[:, None], column, column[:, None], x.astype(object), x.tolist()]:
        (part,) = parts_of(form)
        np.testing.assert_array_equal(np.float32(part[:]), x)
    np.testing.assert_array_equal(parts_of(Tensor())[0], X)
    found = fit([forms[3], x[:0], x[:300]], init=x[:9])
    np.testing.assert_array_equal(
        found.centroids, fit(np.vstack([x, x[:300]]), init=x[:9]).centroids
    )
    labels = kmeans.assign(found.centroids, [x[:300], *forms], objective="euclidean").labels
    expected = reference.scores(found.centroids, x, "euclidean").argmax(1)
    np.testing.assert_array_equal(labels, np.concatenate([expected[:300], *[expected] * 5]))


def test_a_new_n_compiles_nothing(caplog):
    def use(n):
        kmeans.assign(fit(X[:n]).centroids, X[:n], objective="euclidean")

    use(700)
    with jax.log_compiles():
        use(699), use(600)
        assert "Compiling" not in caplog.text
        fit(X[:, :5], 2, init=X[:2, :5], iterations=1)
    assert "Compiling" in caplog.text


def test_bad_input_is_named(tmp_path):
    np.savez(tmp_path / "two.npz", a=X, b=X)
    pq.write_table(pa.table({"x": [[1.0], [2.0], None]}), tmp_path / "gap.parquet")
    (tmp_path / "cut.npy").write_bytes(b"\x93NUMPY\x01\x00v\x00{'de")
    for options, message in [
        ({"key": 0}, r"jax\.random\.key"),
        ({"weights": 2.0}, "one for each of 700 rows"),
        ({"tolerance": np.inf}, "finite"),
        ({"iterations": 2.5}, "whole number"),
        ({"kernel": "hopper"}, "choose portable"),
        ({"init": X[:9], "restarts": 2}, "would be alike"),
        ({"x": scipy.sparse.eye(20)}, "sparse matrix"),
        ({"x": [[1, 2], [3]]}, "no table of numbers"),
        ({"x": tmp_path / "two.npz"}, "one of: a, b"),
        ({"x": tmp_path / "gap.parquet"}, "row 2 is empty"),
        ({"x": tmp_path / "cut.npy"}, "no whole .npy"),
    ]:
        with pytest.raises(InputError, match=message):
            fit(**options)
    with pytest.raises(InputError, match=r"use kmeans\.lloyd"):
        jax.jit(fit)(X)


def test_assign_refuses_what_would_mislabel_or_mix(tmp_path):
    out, new, rows = tmp_path / "fit", tmp_path / "new", str(tmp_path / "x.npy")
    fit(out=out)
    for x, to, options, message in [
        (X, out, {}, "holds a fit"),
        (X, new, {"objective": "spherical"}, "is a euclidean fit"),
        (X[:, :5], new, {}, r"\(9, 6\) and \(700, 5\)"),
        (np.where(np.eye(700, 6, -3), np.nan, X), new, {}, "row 3 of .* holds NaN"),
    ]:
        np.save(rows, x)
        with pytest.raises(InputError, match=message):
            files.assign_files(out, [rows], to, mesh="1x1", **options)
    assert not list(new.glob("*"))
    (out / "fit.json").unlink()
    with pytest.raises(InputError, match="give --objective"):
        files.assign_files(out, [rows], new)


def test_rows_and_results_in_an_object_store(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(copies, "BLOCK", 1024)
    x = normal(3000, 8)
    np.save(tmp_path / "a.npy", x[:2000])
    np.savez(tmp_path / "b.npz", x[2000:2500])
    safetensors.numpy.save_file({"x": x[2500:]}, tmp_path / "c.safetensors")
    names = [f"gs://rows/{name}" for name in ("a.npy", "b.npz", "c.safetensors")]
    for file in names:
        bucket.put_file(tmp_path / file[10:], file)
    first = ArrayFile(names[0])
    np.testing.assert_array_equal(first[1000:1010], x[1000:1010])
    assert not first.open()[1500].any()  # it was not fetched

    monkeypatch.chdir(tmp_path)
    fit = jfeat.fit_kmeans(KEY, names, 5, objective="euclidean", out="gs://rows/fit", mesh="1x1")
    expected = jfeat.fit_kmeans(KEY, x, 5, objective="euclidean", mesh="1x1")
    np.testing.assert_array_equal(fit.centroids, expected.centroids)
    files.assign_files("gs://rows/fit", names, "gs://rows/labels", mesh="1x1")
    labels = ArrayFile("gs://rows/labels/labels.npy")[:]
    np.testing.assert_array_equal(labels, reference.scores(fit.centroids, x, "euclidean").argmax(1))
    assert len(list(tmp_path.iterdir())) == 3
