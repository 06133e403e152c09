import json
import re
import shutil
import sys

import numpy as np
import pytest
from PIL import Image

import jfeat

import reference
import support
from support import JFEAT, finish, normal, start


def command(*arguments, status=0):
    return finish(start(*JFEAT, *arguments), status)


def test_help_imports_nothing_heavy():
    script = "import sys, jfeat.cli\ntry: jfeat.cli.main()\n"
    script += "finally: print({'jax', 'numpy', 'PIL'} & set(sys.modules))"
    output = finish(start(sys.executable, "-c", script, "train", "--help"))
    assert "--layers.1.cells" in output
    assert output.endswith("set()\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "nowhere", "--out", "unmade"], "nowhere does not exist; give a folder"),
        (["probe", "nowhere", "--patches", "p.npz"], "there is no model in nowhere"),
        (["plan", "--mesh", "8"], "write it as DATAxMODEL"),
    ],
)
def test_errors_are_one_line(arguments, message):
    (line,) = command(*arguments, status=2).splitlines()
    assert message in line


def test_encode_takes_any_size_and_names_its_rows(run, tmp_path):
    images = support.scenes(3)
    for i, image in enumerate(images):
        Image.fromarray(np.pad(image, ((0, 0), (20 * i, 20 * i)))).save(tmp_path / f"{2 * i}.png")
    (tmp_path / "1.png").touch()
    assert "1.png: the file is empty" in command(
        "encode", run, tmp_path, "--out", tmp_path / "out/y.npy", "--layer", "complex1"
    )
    assert [name[-5:] for name in json.loads((tmp_path / "out/y.names.json").read_text())] == [
        "0.png",
        "2.png",
        "4.png",
    ]
    np.testing.assert_allclose(
        np.load(tmp_path / "out/y.npy"),
        reference.encode(jfeat.load(run), images)["complex1"],
        atol=1e-3,
    )


def test_inspect_shows_what_a_run_would_see_and_never_its_own_sheet(tmp_path):
    support.write_scenes(tmp_path / "photos", 9)
    for name in ("a.cr2", "b.cr2", "c.cr2", "d\udce9.cr2", "a.txt"):
        (tmp_path / "photos" / name).write_text("?")
    sheet = tmp_path / "photos" / "crops.png"
    first, again = (
        command("inspect", sheet.parent, "--out", sheet, *more) for more in ([], ["--all"])
    )
    assert "9 images; 4 files not used (.cr2); 1 side file\n" in first
    assert "40 x 40 to 118 x 82" in first
    assert (first.count("camera raw"), again.count("camera raw")) == (3, 4)
    assert "9 images; 4 files not used (.cr2); 2 side files" in again
    crops, _ = next(jfeat.Crops(sheet.parent).stream(1))
    np.testing.assert_array_equal(np.asarray(Image.open(sheet))[1:65:2, 1:65:2], crops[0, ..., 0])


def test_probe_from_two_sources(run, folder, tmp_path):
    out = shutil.copytree(run, tmp_path / "run")
    np.save(tmp_path / "rings.npy", support.rings(20))
    assert "Best of 20 in simple2" in command(
        "probe", out, "--positives", tmp_path / "rings.npy", "--negatives", folder
    )
    assert json.loads((out / "probes" / "rings.json").read_text())["patches"] == 3 * 20 + 14 * 40


def test_kmeans_writes_exact_labels_for_its_centroids_or_nothing(tmp_path):
    x = normal(2500, 1024).astype(np.float64) + 1e9
    files = [tmp_path / "b.npy", tmp_path / "a.npy"]
    np.save(files[0], x[:700])
    np.save(files[1], x[700:])
    arguments = [
        "kmeans",
        *files,
        "--k",
        5,
        "--objective",
        "euclidean",
        "--iterations",
        2,
        "--top",
        2,
        "--out",
        tmp_path / "out",
    ]
    command(*arguments)
    found = {path.stem: np.load(path) for path in (tmp_path / "out").glob("*.npy")}
    scores = reference.scores(found["centroids"], x, "euclidean")
    np.testing.assert_array_equal(found["labels"], scores.argmax(1))
    np.testing.assert_allclose(found["top_scores"], np.sort(scores)[:, :-3:-1], rtol=1e-5)
    np.testing.assert_array_equal(found["sizes"], np.bincount(found["labels"]))
    command("assign", tmp_path / "out", files[1], "--top", 2, "--out", tmp_path / "new")
    for name in ("labels", "top_labels", "scores"):
        np.testing.assert_array_equal(np.load(tmp_path / f"new/{name}.npy"), found[name][700:])
    x[-1, 0] = np.nan
    np.save(files[1], x[700:])
    assert re.search(r"row 1799 of .*a\.npy holds NaN", command(*arguments, status=2))
    np.testing.assert_equal(
        {path.stem: np.load(path) for path in (tmp_path / "out").glob("*.npy")}, found
    )
