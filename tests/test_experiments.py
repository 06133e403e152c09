"""Each experiment runs, at a size that takes seconds."""

import json
import re
import shutil
import sys

import numpy as np
import pytest
from PIL import Image

import jfeat
from jfeat.report import probe, probe_set

import support
from support import ROOT, TINY_FLAGS, finish, start

slow = pytest.mark.slow


def experiment(name, *arguments, **env):
    return finish(
        start(sys.executable, ROOT / "experiments" / f"{name}.py", *arguments, **env), timeout=900
    )


@pytest.fixture
def patches(tmp_path):
    return support.write_patches(tmp_path / "p.npz")


@slow
def test_the_belt_is_pooled_and_the_poles_are_not(tmp_path):
    output = experiment("toy", "--out", tmp_path)
    belt, _, poles = map(
        float, re.search(r"belt: (\S+) to (\S+)\. At the poles: (\S+)\.", output).groups()
    )
    assert belt > 0.9
    assert poles < 0.2


def test_layer1(folder, tmp_path):
    experiment("layer1", folder, "--out", tmp_path, *(flag for flag in TINY_FLAGS if ".0." in flag))
    assert {"filters.png", "groups.png"} <= {path.name for path in tmp_path.iterdir()}


@pytest.mark.parametrize(
    ("name", "keeps_all_groups"),
    [
        ("rare_faces", True),
        pytest.param("detector", True, marks=slow),
        pytest.param("faces", False, marks=slow),
        pytest.param("paper", False, marks=slow),
    ],
)
def test_stacks(name, keeps_all_groups, folder, patches, tmp_path):
    flags = [flag for flag in TINY_FLAGS if not (keeps_all_groups and "1.groups" in flag)]
    flags += ["--layers.1.size=4"]  # all of the tiny first layer's map
    output = experiment(
        name, folder, "--out", tmp_path / "run", "--seed", 1, "--patches", patches, *flags
    )
    assert re.search(r"Best of \d+ in complex2", output)
    assert json.loads((tmp_path / "run/config.json").read_text())["config"]["mirror"] == (
        name == "rare_faces"
    )


def test_the_assembled_stack_can_be_probed(folder, patches, tmp_path):
    arguments = folder, "--out", tmp_path / "run", "--seed", 1, *TINY_FLAGS
    experiment("stack", *arguments, JAX_NUM_CPU_DEVICES=2)
    result = probe.probe(jfeat.load(tmp_path / "run"), probe_set.load(patches), mesh="1x1")
    assert result["layers"]["simple2"]["best"][0]["average_precision"] > 1.5 * result["chance"]


@slow
def test_table1_then_invariance(run, folder, patches, tmp_path):
    out = shutil.copytree(run, tmp_path / "run")
    output = experiment(
        "table1", folder, "--out", out, "--patches", patches, "--no-report", *TINY_FLAGS
    )
    assert float(re.search(r"(\S+)  \(.*SVM", output)[1]) > 0.9
    np.save(tmp_path / "rings.npy", support.rings(20))
    experiment(
        "invariance",
        out,
        "--positives",
        tmp_path / "rings.npy",
        "--negatives",
        folder,
        "--name",
        "table1",
    )
    found = json.loads((out / "invariance/results.json").read_text())
    assert len(found["top"]) == len(found["first"]) == 2
    assert found["tolerance"]["groups"][0] == 1 > found["tolerance"]["groups"][3]


@slow
def test_studies(folder, patches, tmp_path):
    shared = ["--patches", patches, "--seeds", 1, *TINY_FLAGS]
    table = experiment("ablations", folder, "--out", tmp_path / "a", *shared)
    assert len(re.findall(r"\| \d\.\d{3} ", table)) == 12
    people = support.write_scenes(tmp_path / "people", 4)
    experiment(
        "emergence",
        folder,
        "--people",
        people,
        "--cells",
        8,
        "--crops",
        256,
        "--out",
        tmp_path / "e",
        *shared,
    )
    assert len(list(tmp_path.glob("e/*/probes/p.json"))) == 4


@slow
def test_scaling_resumes_and_merges(folder, tmp_path):
    def scaling(name, *options):
        experiment("scaling", "--out", tmp_path / name, *options, JAX_NUM_CPU_DEVICES=2)
        lines = (tmp_path / name / "scaling.jsonl").read_text().splitlines()
        return list(map(json.loads, lines))

    step = "--n", 512, "--k", 16, "--d", 8, "--modes", "weak", "--iterations", 2
    first = scaling("a", *step, "--meshes", "2x1")
    lines = scaling("a", *step)
    assert lines[:2] == first
    assert [line["mesh"] for line in lines[::2]] == ["2x1", "1x1", "1x2"]
    (line,) = scaling("b", folder, *TINY_FLAGS, "--meshes=2x1", "--modes=weak", "--iterations=1")
    assert {"layer 1 whitening", "layer 2 grouping"} <= line["stages"].keys()
    assert scaling("b", "--merge", tmp_path / "a", tmp_path / "a") == [line, *lines]
    assert (tmp_path / "b/scaling.png").exists()


def test_scaling_has_a_line_for_each_family_against_the_smallest_run(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "experiments")
    from scaling_plot import speed_ups

    times = [("2x2", 4, 4), ("4x1", 4, 2), ("2x1", 2, 5), ("2x1", 2, 4), ("2x1", 2, 8)]
    lines = [
        {"mesh": mesh, "devices": count, "seconds": seconds, "predicted": 10, "mode": "weak"}
        for mesh, count, seconds in times
    ]
    found = {model: rows.tolist() for model, rows in speed_ups(lines).items()}
    assert found == {1: [[2, 0.625, 1, 1.25, 0.5], [4, 5, 5, 5, 1]], 2: [[4, 2.5, 2.5, 2.5, 1]]}


@slow
def test_the_benchmark_judges_everyone_alike(tmp_path):
    experiment(
        "benchmarks/kmeans",
        "cpu",
        "--shapes",
        1,
        "--shrink",
        64,
        "--only",
        "jfeat",
        "scikit-learn",
        "--out",
        tmp_path / "b.json",
    )
    results = json.loads((tmp_path / "b.json").read_text())["races"][0]["results"]
    assert results["jfeat"]["score"] == pytest.approx(results["scikit-learn"]["score"], rel=0.02)


@slow
@pytest.mark.parametrize("recipe", ["triangle", "relu", "random", "complex", "deep"])
def test_cifar10(recipe, tmp_path):
    for name, images in {"rings": support.rings(30, 32), "scenes": support.scenes(30)}.items():
        (tmp_path / "images" / name).mkdir(parents=True)
        for i, image in enumerate(images):
            Image.fromarray(image).save(tmp_path / "images" / name / f"{i}.png")
    images, options = (
        tmp_path / "images",
        ("--recipe", recipe, "--shrink", 16 if recipe in ("complex", "deep") else 200),
    )
    experiment("cifar10", images, "--test", images, "--out", tmp_path / "run", *options)
    assert json.loads((tmp_path / "run/classifiers/cifar10.json").read_text())["accuracy"] > 0.9


@slow
def test_detector_limits(run, folder, patches, tmp_path):
    out = shutil.copytree(run, tmp_path / "run")
    probe.save(out, "rings", probe.probe(jfeat.load(run), probe_set.load(patches)))
    assert "Tilted: 0°" in experiment("detector_limits", out, folder, "--out", tmp_path)
    assert {"found.png", "missed.png"} & {path.name for path in tmp_path.iterdir()}
