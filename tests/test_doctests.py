"""Runs the examples in the source's docstrings."""

import doctest
import importlib
from pathlib import Path

import pytest

SOURCE_DIRECTORY = Path(__file__).resolve().parents[1] / "src"
MODULES = [
    ".".join(path.relative_to(SOURCE_DIRECTORY).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(SOURCE_DIRECTORY.rglob("*.py"))
    if ">>> " in path.read_text("utf-8")
]


@pytest.mark.parametrize("module", MODULES)
def test_docstring_examples_pass(module):
    results = doctest.testmod(importlib.import_module(module))
    assert results.attempted and not results.failed
