"""`registry` imports its names at first use, and shows type checkers the same ones."""

import ast
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import registry


def test_type_checkers_see_the_names_that_python_does():
    tree = ast.parse(Path(registry.__file__).read_text(encoding="utf-8"))
    [typed] = [node.body for node in tree.body if isinstance(node, ast.If)]
    seen = {
        alias.asname: getattr(import_module(line.module), alias.name)
        for line in typed
        for alias in line.names
    }
    assert seen == {name: getattr(registry, name) for name in registry.__all__}


def test_a_name_imports_only_what_it_needs(root):
    code = "import sys; from registry import ExecutionContext, Reply; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True).split()
    assert {name.split(".")[1] for name in modules if name.startswith("registry.")} == {"core"}
