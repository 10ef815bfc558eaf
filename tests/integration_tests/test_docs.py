"""Every Python example in the docs runs, in order, and gives the results that it states."""

import ast
import asyncio
import inspect
import pathlib
import re

import pytest

from routing_core import Verdict
from routing_core.options import AgentOptions, LocalOptions

ROOT = pathlib.Path(__file__).parents[2]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(page.read_text())
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch, served):
    monkeypatch.chdir(tmp_path)
    source = "\n".join(BLOCK.findall(page.read_text())).replace("http://127.0.0.1:8000/v1", served)
    assert "assert " in source
    code = compile(source, str(page), "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if inspect.iscoroutine(result := eval(code, {"__name__": "example"})):
        asyncio.run(result)


def test_the_reference_has_every_option_and_field():
    reference = (ROOT / "docs/reference.md").read_text()
    names = {*LocalOptions.model_fields, *AgentOptions.model_fields, *Verdict.model_fields}
    assert not [name for name in names if f"`{name}`" not in reference]
