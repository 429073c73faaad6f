"""Runs the manual's examples: each page's `python` and `console` blocks, in order, beside a fresh demo."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from lesionfield.cli import main

ROOT = Path(__file__).resolve().parents[1]
BLOCK = re.compile(r"^```(python|console)\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
    if BLOCK.search(page.read_text("utf-8"))
]


def run_command(line):
    result = CliRunner().invoke(main, shlex.split(line, comments=True), catch_exceptions=False)
    assert result.exit_code == 0, f"lesionfield {line}\n{result.output}"


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    directory = tmp_path_factory.mktemp("manual") / "demo"
    run_command(f"demo -o {shlex.quote(str(directory))}")
    return directory


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_examples_run(page, demo, tmp_path, monkeypatch):
    if "import mirp" in page.read_text("utf-8"):
        pytest.importorskip("mirp", reason="needs the extra named texture")
    shutil.copytree(demo, tmp_path / "demo")
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for language, code in BLOCK.findall(page.read_text("utf-8")):
        if language == "python":
            exec(compile(code, str(page), "exec"), namespace)
        else:
            for line in re.findall(r"^\$ lesionfield (.*)", code.replace("\\\n", " "), re.MULTILINE):
                run_command(line)
