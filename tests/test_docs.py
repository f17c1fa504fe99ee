"""Checks the documentation's relative links, and runs the example in adding-a-family.md."""

import re
import runpy
import sys
from contextlib import closing
from pathlib import Path

import pytest

from handlers import families
from handlers.families import registry
from tests.conftest import TINY_SETTINGS
from tests.tiny.common import make_image

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
CODE_BLOCK = re.compile(r"^(`{3,}).*?^\1$", re.MULTILINE | re.DOTALL)
RELATIVE_LINK = re.compile(r"\]\((?![a-z]+:)([^)\s]+)\)")
# A Python block whose first line is a comment with the path of its file.
EXAMPLE_FILE = re.compile(r"^```python\n# (\S+\.py)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
EXAMPLE_PACKAGE = "handlers.families.my_family"


def read_prose(page):
    return CODE_BLOCK.sub("", page.read_text(encoding="utf-8"))


def get_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"^#+ (.+)$", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def find_broken_links(page):
    for link in RELATIVE_LINK.findall(read_prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in get_anchors(target)):
            yield link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_relative_links_resolve(page):
    assert list(find_broken_links(page)) == []


def test_link_check_detects_missing_files_and_anchors(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `top_k` setting\n```sh\n# comment [a](ignored.md)\n```\n"
        "[a](#the-top_k-setting) [b](https://example.com) [c](missing.md) [d](page.md#comment)\n"
    )
    assert list(find_broken_links(page)) == ["missing.md", "page.md#comment"]


@pytest.fixture
def example_checkpoint(tmp_path, monkeypatch):
    """Install and register the example family, and yield its tiny checkpoint's directory."""
    page = (ROOT / "docs/adding-a-family.md").read_text(encoding="utf-8")
    sources = dict(EXAMPLE_FILE.findall(page))
    family = eval(sources.pop("handlers/families/registry.py"), dict(vars(registry)))
    monkeypatch.setattr(registry, "FAMILIES", (*registry.FAMILIES, family))
    for path, source in sources.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(source, encoding="utf-8")
    search_path = [*families.__path__, str(tmp_path / "handlers/families")]
    monkeypatch.setattr(families, "__path__", search_path)

    tiny_module = runpy.run_path(str(tmp_path / "tests/tiny/my_family.py"))
    tiny_module["build_checkpoint"](tmp_path / "checkpoint")
    yield tmp_path / "checkpoint"
    del sys.modules[EXAMPLE_PACKAGE], sys.modules[f"{EXAMPLE_PACKAGE}.handler"]
    del families.my_family


def test_example_family_generates_from_an_image(example_checkpoint):
    inputs = [{"image": make_image(seed=seed), "text": "What is this?"} for seed in (0, 1)]
    parameters = {"min_new_tokens": 4, "max_new_tokens": 4, "details": True}
    with closing(registry.EndpointHandler(example_checkpoint, **TINY_SETTINGS)) as handler:
        assert type(handler).__module__ == f"{EXAMPLE_PACKAGE}.handler"
        completions = handler({"inputs": inputs, "parameters": parameters})
    first_logprobs, second_logprobs = (
        [token["logprob"] for token in completion["details"]["tokens"]]
        for completion in completions
    )
    assert len(first_logprobs) == len(second_logprobs) == 4
    assert first_logprobs != pytest.approx(second_logprobs, abs=1e-3)
