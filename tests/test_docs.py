"""The docs' code runs, the errors in them are as they really print, and every public name is documented."""

import importlib
import inspect
import os
import re

import pytest
from support import ROOT

import compmodel as cm

PAGES = [
    path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))) if "```python" in path.read_text()
]


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if page.name != "errors.md"], ids=lambda page: page.name)
def test_the_code_on_each_page_runs(page, tmp_path):
    if re.search(r"\bignite\b", "".join(blocks(page.read_text(), "python"))):
        pytest.importorskip("ignite", reason="Ignite has no release for this Python")

    def run_page(local_rank):
        os.chdir(tmp_path)
        namespace = vars(importlib.import_module("__main__"))
        for block in blocks(page.read_text(), "python"):
            exec(compile(block, page.name, "exec"), namespace)

    # Its own ranks, since a page may install the plugin or allow a class.
    cm.spawn("gloo", run_page, nproc_per_node=2)


@pytest.mark.parametrize(
    ("code", "printed"),
    re.findall(r"```python\n(.*?)```\s+```text\n(.*?)```", (ROOT / "docs/errors.md").read_text(), re.DOTALL),
)
def test_each_error_prints_as_the_docs_show(rank_pools, code, printed):
    def on_each_rank():
        try:
            exec(compile(code, "train.py", "exec"), {"cm": cm, "torch": __import__("torch"), "rank": cm.get_rank()})
        except Exception as error:
            return f"{type(error).__module__}.{type(error).__name__}: {error}\n".removeprefix("builtins.")

    ranks = rank_pools(2, "gloo")
    ranks.restart()
    # A line of three dots stands for lines that depend on the machine.
    assert re.fullmatch(r"(?s)" + re.sub(r"(\\ )*(\\.){3}\\\n", ".*", re.escape(printed)), ranks.run(on_each_rank)[0])


@pytest.mark.parametrize(
    ("name", "page"), [("", "api"), (".tensors", "tensors"), (".testing", "testing"), (".workspace", "workspace")]
)
def test_every_public_name_has_a_docstring_and_a_place_in_the_manual(name, page):
    module, text = importlib.import_module(f"compmodel{name}"), (ROOT / f"docs/{page}.md").read_text()
    for public in module.__all__:
        assert inspect.getdoc(getattr(module, public)), public
        assert re.search(rf"\b{public}\b", text), public
