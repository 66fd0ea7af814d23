"""A plug-in for a released manual's tests. It leaves out each example that a later manual has word for word.

That manual's own tests run it. `LATER_MANUALS` lists their folders.
"""

import ast
import os
import re
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests import programs

READS_AN_EXAMPLE = re.compile(r"alerts\.jsonl|prompts\.jsonl|litellm\.yaml")
"""These files come from the manual too, so the same command is another example in each manual."""


@pytest.fixture(autouse=True)
def _forked(request, monkeypatch):
    """Runs a page's Python as today's tests do, without importing everything anew."""

    def run(_command, **options):
        page, *sources = ast.literal_eval(options["input"].decode())
        ran = programs.run(programs.run_blocks, page, sources)
        return SimpleNamespace(returncode=ran.returncode, stderr=ran.stderr.encode())

    if request.node.originalname == "test_a_page_s_python_runs":
        monkeypatch.setattr(request.module, "subprocess", SimpleNamespace(run=run))


def pytest_collection_modifyitems(config, items):
    later = [Path(folder) for folder in os.environ["LATER_MANUALS"].split(os.pathsep)]
    (docs,) = {item.module for item in items if item.path.name == "test_docs.py"}

    @cache
    def texts(root, *languages):
        pages = [root / "README.md", *root.glob("docs/*.md")]
        return [block.text for block in docs.blocks(*languages, pages=pages)]

    def python_of(page):
        return [block.text for block in docs.blocks("python", pages=[page])] if page.exists() else []

    def scripts_of(root):
        return {path.name: docs.read(path) for path in root.glob("docs/examples/*.py")}

    def is_in(root, item):
        given = item.callspec.params if hasattr(item, "callspec") else {}
        match item.originalname:
            case "test_a_page_s_python_runs":
                return python_of(given["page"]) == python_of(root / given["page"].relative_to(docs.ROOT))
            case "test_a_yaml_block_is_a_valid_configuration":
                return given["block"].text in texts(root, "yaml")
            case "test_a_command_line_runs" if not READS_AN_EXAMPLE.search(line := given["line"].text):
                return any(line in text.splitlines() for text in texts(root, "sh", "console"))
        return item.path.name == "test_examples.py" and scripts_of(root) == scripts_of(docs.ROOT)

    repeats = [item for item in items if any(is_in(root, item) for root in later)]
    config.hook.pytest_deselected(items=repeats)
    items[:] = [item for item in items if item not in repeats]
