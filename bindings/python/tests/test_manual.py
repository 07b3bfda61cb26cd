"""The manual's links, and its examples in Python and C. Those in Rust are doctests."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import cuvmm

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in headings}


def test_every_link_leads_somewhere():
    links = [
        (page, page.parent / (path or page.name), anchor)
        for page in PAGES
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text())
    ]
    broken = [
        f"{page.name}: {target.name}#{anchor}"
        for page, target, anchor in links
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert links
    assert broken == []


@pytest.mark.gpu
@pytest.mark.parametrize(
    "code",
    [
        pytest.param(code, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, code in enumerate(examples(page, "python"))
        if "model.onnx" not in code
    ],
)
def test_a_python_example_prints_what_it_says(code, tmp_path):
    if not all(map(importlib.util.find_spec, re.findall(r"^import (\w+)", code, re.M))):
        pytest.skip("it needs a library that is not installed")
    command, variables = [sys.executable, "-c", code], {**os.environ, "CUVMM": "1"}
    printed = subprocess.check_output(command, cwd=tmp_path, env=variables, text=True)
    assert set(re.findall(r"print\(.*  # (.*)", code)) <= set(printed.splitlines())


def test_the_c_example_runs(tmp_path):
    [code], folder = examples(ROOT / "docs/c.md", "c"), cuvmm.library_path().parent
    flags = [f"-I{cuvmm.include_dir()}", f"-L{folder}", f"-Wl,-rpath,{folder}", "-lcuvmm"]
    subprocess.run(["cc", "-xc", "-", *flags], input=code, text=True, cwd=tmp_path, check=True)
    assert subprocess.run(tmp_path / "a.out", check=False).returncode == 0
