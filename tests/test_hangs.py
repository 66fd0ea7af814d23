"""A hang ends the suite by itself, and shows where it was."""

import subprocess
import sys

import pytest

FOR_EVER = "import os, threading\ndef for_ever():\n    os.mkdir('reached')\n    threading.Event().wait()\n"
HANGS = {
    "while collecting": "for_ever()",
    "in a test": "def test_it():\n    for_ever()",
    "at exit": "def test_it():\n    threading.Thread(target=for_ever).start()",
}


@pytest.mark.parametrize("where", HANGS)
def test_a_hang_ends_with_its_stack(where, root, tmp_path, monkeypatch):
    (path := tmp_path / "test_hanging.py").write_text(FOR_EVER + HANGS[where])
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTHONPATH", str(root))
    options = [
        "-c",
        root / "pyproject.toml",
        "--rootdir",
        tmp_path,
        "--confcutdir",
        tmp_path,
        "-o",
        "faulthandler_timeout=1",
    ]
    command = [sys.executable, "-m", "pytest", "-p", "tests.hangs", *options, path]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert ran.returncode == 1 and "Timeout (0:00:01)" in ran.stderr and "most recent call" in ran.stderr
    # On a busy machine, the time may be up before the hang is reached.
    assert "in for_ever" in ran.stderr or not (tmp_path / "reached").exists()
