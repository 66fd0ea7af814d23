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
def real_llamacpp(tmp_path_factory):
    """Its address. The window is 1,024 tokens."""
    models, server = os.environ.get("MODELREG_TEST_OLLAMA_MODELS"), shutil.which("llama-server")
    if not (models and server):
        pytest.skip("needs a real server: put llama-server on PATH, and set MODELREG_TEST_OLLAMA_MODELS")
    # A build for any CPU is four times slower with 16-bit floats, in the weights or in the cache.
    model = tmp_path_factory.mktemp("llamacpp") / "model.gguf"
    quantize = Path(server).resolve().with_name("llama-quantize")
    subprocess.run([quantize, weights(Path(models)), model, "q8_0", "1"], capture_output=True, check=True)
    port = reserved_port()
    command = [server, "--model", model, "--host", "127.0.0.1", "--port", str(port), "--ctx-size", "1024"]
    command += ["--cache-type-k", "f32", "--cache-type-v", "f32", "--no-warmup"]
    command += ["--parallel", "1", "--threads", "1", "--jinja", "--chat-template", TEMPLATE]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        yield wait_until_ready(f"http://127.0.0.1:{port}", process)
    finally:
        process.kill()
        process.wait()
        model.unlink()


def wait_until_ready(url, process):
    for _ in range(600):
        assert process.poll() is None, "llama-server ended at its start"
        try:
            httpx.get(f"{url}/health").raise_for_status()
            return url
        except httpx.HTTPError:
            time.sleep(0.1)
    raise RuntimeError("llama-server did not start")
