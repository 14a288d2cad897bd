"""The manual's Python blocks and the docstrings' examples run, and its links resolve."""

import doctest
import importlib
import re
from pathlib import Path

import jax
import matplotlib
import pytest

import jaxsmooth as js

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
DOCTEST_PATHS = [
    path for path in sorted((ROOT / "jaxsmooth").rglob("*.py")) if ">>>" in path.read_text()
]


def extract_python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page", list(filter(extract_python_blocks, PAGES)), ids=lambda page: page.name
)
def test_page_runs(page, tmp_path, monkeypatch):
    matplotlib.use("Agg")
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    try:
        for block in extract_python_blocks(page):
            exec(compile(block, page.name, "exec"), namespace)
    finally:
        jax.config.update("jax_enable_x64", False)
    assert len(namespace) > 2


@pytest.mark.parametrize("path", DOCTEST_PATHS, ids=lambda path: path.stem)
def test_docstring_examples(path, x64):
    name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    failed, attempted = doctest.testmod(importlib.import_module(name))
    assert attempted and not failed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]


def test_api_page_lists_every_public_name():
    text = (ROOT / "docs" / "api.md").read_text()
    for module in (js, js.core, js.batch):
        assert [name for name in module.__all__ if not re.search(rf"[`.]{name}\b", text)] == []
