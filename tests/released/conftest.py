import io
import os
import subprocess
import sys
import tarfile
from functools import cache
from pathlib import Path

import pytest

from tests.programs import QUICK_START

FIRST, SECOND = "ebfa8e6", "85c14dc"
"""Versions 0.1.0 and 0.2.0."""
BOTH = pytest.mark.parametrize("released", [FIRST, SECOND], ids=["0.1.0", "0.2.0"], indirect=True)


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """Gives the folder of a commit's code and manual."""

    @cache
    def unpacked(commit):
        root = Path(__file__).parents[2]
        archive = subprocess.run(["git", "-C", root, "archive", commit], capture_output=True)
        if archive.returncode:
            pytest.skip(f"needs the commit {commit} in this clone's history")
        folder = tmp_path_factory.mktemp("released")
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(folder, filter="data")
        return folder

    return unpacked


@pytest.fixture
def released(request, folder_of):
    """The folder of the last released version, unless a test names another."""
    return folder_of(getattr(request, "param", SECOND))


@pytest.fixture
def run_released(released):
    """Runs Python on the released code, and gives what it printed."""

    def run(option, program, *arguments, exit_code=0):
        arguments = option, QUICK_START + program if option == "-c" else program, *arguments
        environment = os.environ | {"PYTHONPATH": str(released)}
        ran = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
        assert ran.returncode == exit_code, ran.stderr
        return ran.stdout

    return run
