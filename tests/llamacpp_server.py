"""A real llama.cpp server, which loads the weights of the tests' Ollama model."""

import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import httpx
import pytest

from tests.ports import reserved_port

# Like Qwen 3.5's template, it takes only one system message. Tool calls have the form that Qwen uses.
TEMPLATE = r"""
{%- if tools %}
{{- '<|im_start|>system\nTools:\n<tools>\n' }}
{%- for tool in tools %}{{ tool | tojson }}{{ '\n' }}{% endfor %}
{{- '</tools><|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
  {%- if message.role == 'system' and not loop.first %}
    {{- raise_exception('System message must be at the beginning.') }}
  {%- endif %}
  {{- '<|im_start|>' + message.role + '\n' + (message.content or '') }}
  {%- for call in message.tool_calls or [] %}
    {{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
    {{- call.function.arguments | tojson }}{{ '}\n</tool_call>' }}
  {%- endfor %}
  {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}
""".strip()


def weights(models):
    (manifest,) = models.glob("manifests/*/library/smollm2/135m")
    layers = json.loads(manifest.read_text())["layers"]
    (digest,) = [layer["digest"] for layer in layers if layer["mediaType"].endswith(".model")]
    return models / "blobs" / digest.replace(":", "-")


@pytest.fixture(scope="session")
def real_llamacpp():
    """Its address. The window is 1,024 tokens."""
    models = os.environ.get("MODELREG_TEST_OLLAMA_MODELS")
    if not (models and shutil.which("llama-server")):
        pytest.skip("needs a real server: put llama-server on PATH, and set MODELREG_TEST_OLLAMA_MODELS")
    port = reserved_port()
    command = ["llama-server", "--model", weights(Path(models)), "--host", "127.0.0.1", "--port", str(port)]
    command += [
        "--ctx-size",
        "1024",
        "--parallel",
        "1",
        "--threads",
        "1",
        "--jinja",
        "--chat-template",
        TEMPLATE,
    ]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        yield wait_until_ready(f"http://127.0.0.1:{port}", process)
    finally:
        process.kill()
        process.wait()


def wait_until_ready(url, process):
    for _ in range(600):
        assert process.poll() is None, "llama-server ended at its start"
        try:
            httpx.get(f"{url}/health").raise_for_status()
            return url
        except httpx.HTTPError:
            time.sleep(0.1)
    raise RuntimeError("llama-server did not start")
