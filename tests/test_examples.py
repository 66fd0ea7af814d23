import pytest
from fastapi.testclient import TestClient

from registry.testing import faults
from tests import programs


@pytest.fixture
def ollama(serve, monkeypatch):
    server = serve("Serious.", models=["qwen2.5:7b"])
    monkeypatch.setenv("OLLAMA_HOST", server.url)
    return server


PRINTED = {
    "services.py": ["Serious."],
    "own_parts.py": [
        "robot: keywords said 'block'",
        "analyst: qwen2.5:7b said 'It looks like SQL injection.'",
        "The scripted model was asked 1 time",
    ],
    "live_edit.py": ["before: qwen2.5:7b", "after an edit: llama3.1:8b", "after a bad edit: llama3.1:8b"],
    "preferred_model.py": ["coder explicit_model", "qwen2.5:14b tier:2", "without fallback: connection"],
}


@pytest.mark.parametrize("name", PRINTED)
def test_an_example_prints_what_it_should(root, ollama, name):
    ran = programs.run(programs.run_file, str(root / "docs/examples" / name))
    assert (ran.returncode, ran.stdout.splitlines()) == (0, PRINTED[name]), ran.stderr


def test_the_fastapi_example_answers_and_reports_an_outage(root, ollama, monkeypatch):
    monkeypatch.syspath_prepend(root / "docs/examples")
    from fastapi_service import app

    with TestClient(app) as web:
        assert web.post("/summaries", json={"text": "x"}).json() == {
            "summary": "Serious.",
            "model": "qwen2.5:7b",
        }
        ollama.always(faults.error(400))
        assert web.post("/summaries", json={"text": "x"}).status_code == 503
