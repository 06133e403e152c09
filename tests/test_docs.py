"""The manual's examples run as written."""

import json
import re
import shlex
import shutil
import sys

import pytest
from PIL import Image

from jfeat import config_file
from jfeat.studies import sweep

import support
from support import JFEAT, ROOT, TINY_FLAGS, finish, start

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    """Python blocks, and the jfeat commands in shell blocks, in order."""
    for language, block in re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(), re.M | re.S):
        lines = [
            shlex.split(line, comments=True)
            for line in block.splitlines()
            if line.startswith("jfeat ")
        ]
        yield from [block] if language == "python" else (line[1:] for line in lines)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.slow] * (page.stem == "experiments"), id=page.name)
        for page in PAGES
        if any(examples(page))
    ],
)
def test_examples(page, run, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("photos", "other"):
        shutil.copytree(folder, name)
    (tmp_path / "cats").mkdir()
    for i, image in enumerate(support.rings(8)):
        Image.fromarray(image).save(f"cats/{i}.png")
    for name in ("cats", "other"):
        shutil.copytree(name, f"labelled/{name}")
    support.write_patches(tmp_path / "patches.npz")
    for text, name in re.findall(r"^```toml\n(# (\S+).*?)^```", page.read_text(), re.M | re.S):
        (tmp_path / name).write_text(text)
        (sweep.read if "[grid]" in text else config_file.read)(name)
    if "jfeat train" not in page.read_text():
        shutil.copytree(run, "runs/mine")
    names = {}
    for example in examples(page):
        if isinstance(example, str):
            exec(example, names)
        else:
            small = {"train": TINY_FLAGS, "report": ["--crops=300"]}.get(example[0], [])
            finish(start(*JFEAT, *example, *small))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text()):
        assert (page.parent / target).exists(), target


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_an_installed_package_runs_outside_the_checkout(kind, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    finish(start(sys.executable, "-m", "venv", "env"))
    package = f"git+{ROOT.as_uri()}"
    if kind == "wheel":
        finish(start("env/bin/pip", "wheel", "--no-deps", ROOT))
        (package,) = tmp_path.glob("*.whl")
    finish(start("env/bin/pip", "install", package))
    assert list(tmp_path.glob("env/lib/*/site-packages/jfeat/py.typed"))
    finish(start("env/bin/jfeat", "train", folder, "--out", "run", *TINY_FLAGS))
    assert "demonstration" in finish(start("env/bin/jfeat", "demo"))
    layers = json.loads((tmp_path / "runs/demo/probes/faces.json").read_text())["layers"]
    assert layers["simple2"]["best"][0]["average_precision"] > 0.6
