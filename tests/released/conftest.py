import io
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

RELEASED = "ebfa8e6"
"""Version 0.1.0."""


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """The folder of the released version's code and manual."""
    root = Path(__file__).parents[2]
    archive = subprocess.run(["git", "-C", root, "archive", RELEASED], capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs the commit {RELEASED} in this clone's history")
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


@pytest.fixture
def run_released(released):
    """Runs Python on the released code, and gives what it printed."""

    def run(*arguments):
        environment = os.environ | {"PYTHONPATH": str(released)}
        ran = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
        assert ran.returncode == 0, ran.stderr
        return ran.stdout

    return run
