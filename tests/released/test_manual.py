"""Each released manual's examples run on today's code, by the released tests of that manual."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.released.conftest import FIRST, SECOND

NO_EXAMPLES = "each_block or is_documented or link or public_names"
"""These check the manual itself."""
PLUG_IN = "(python_runs and providers.md) or test_the_example_provider"
"""CHANGELOG.md gives the upgrade step of 0.1.0's plug-ins."""


@pytest.mark.parametrize(
    ("released", "later", "left_out"),
    [(FIRST, [SECOND], f"{NO_EXAMPLES} or {PLUG_IN}"), (SECOND, [], NO_EXAMPLES)],
    indirect=["released"],
    ids=[FIRST, SECOND],
)
def test_every_example_still_runs(released, later, left_out, folder_of, root, tmp_path):
    folder = tmp_path / "manual"
    shutil.copytree(released, folder, ignore=shutil.ignore_patterns("registry"))
    (folder / "registry").symlink_to(root / "registry")
    shutil.copy(root / "tests/released/repeats.py", folder)
    shutil.copy(root / "tests/programs.py", folder / "tests")
    tests = ["-p", "repeats", "tests/test_docs.py", "tests/test_examples.py", "-k", f"not ({left_out})"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST")}
    # The plug-ins of other packages take longer to import than most examples take to run.
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    environment["LATER_MANUALS"] = os.pathsep.join(map(str, [root, *map(folder_of, later)]))
    ran = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *tests],
        cwd=folder,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stdout[-4000:]
    # Those tests leave out this one example, and tests/pipeline runs today's.
    script = "docs/examples/credit_pipeline.py"
    if (folder / script).read_text() != (root / script).read_text():
        for scenario in "hard", "retry":
            command = [sys.executable, folder / script, "--scenario", scenario]
            subprocess.run(command, env=environment | {"PYTHONPATH": str(root)}, check=True)
