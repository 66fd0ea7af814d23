"""A plug-in for a released manual's tests. It leaves out each example that a later manual has word for word.

That manual's own tests run it. `LATER_MANUALS` lists their folders.
"""

import os
from pathlib import Path


def pytest_collection_modifyitems(config, items):
    later = [Path(folder) for folder in os.environ["LATER_MANUALS"].split(os.pathsep)]
    (docs,) = {item.module for item in items if item.path.name == "test_docs.py"}

    def example(item, root):
        """What the test runs, as that manual has it; `None` for a test that is always run."""
        if item.originalname == "test_a_page_s_python_runs":
            page = root / item.callspec.params["page"].relative_to(docs.ROOT)
            return [block.text for block in docs.blocks("python", pages=[page] * page.exists())]
        if item.path.name == "test_examples.py":
            return {path.name: path.read_text() for path in root.glob("docs/examples/*.py")}
        return None

    def is_repeat(item):
        own = example(item, docs.ROOT)
        return own and any(example(item, root) == own for root in later)

    repeats = list(filter(is_repeat, items))
    config.hook.pytest_deselected(items=repeats)
    items[:] = [item for item in items if item not in repeats]
