"""`import registry` and a first call load only what they use."""

import json
import os
import subprocess
import sys

from registry.testing import FaultServer

PROGRAM = """
import sys, registry
print(*sys.modules)
with registry.create_container().client() as client:
    client.chat("Hi", max_tokens=5)
print(*sys.modules)
"""
OURS = """
    audit cli gateway integrations output pipeline routing status testing tools
    advisors.cache.advisor advisors.trim privacy.identifiers selection.explain settings.spring_models
    stores.redis transports.aiohttp_transport usage.ledger
    providers.anthropic providers.bedrock providers.gemini providers.ollama providers.openai.responses
"""
LIBRARIES = "aiohttp genai_prices httpx2 javaproperties jsonschema_rs opentelemetry redis stdnum"


def test_a_first_call_to_a_local_model_loads_no_feature_that_is_off(root, write):
    # dependency-injector imports these web frameworks, and so OpenTelemetry, wherever they are installed.
    program = f"import sys; sys.modules.update(fastapi=None, starlette=None)\n{PROGRAM}"
    with FaultServer() as server:
        runtimes = {"lab": {"provider": "vllm", "base-url": server.url}}
        write("application.yml", json.dumps({"layer1": "lab/model", "runtimes": runtimes}))
        environ = {**os.environ, "PYTHONPATH": str(root)}
        printed = subprocess.check_output([sys.executable, "-c", program], env=environ, text=True)
    imported, called = (set(line.split()) for line in printed.splitlines())

    assert not {name for name in imported if name.startswith(("registry.", "pydantic", "asyncio"))}
    assert "registry.providers.openai.codec" in called
    unused = {*LIBRARIES.split(), *(f"registry.{name}" for name in OURS.split())}
    assert called & unused == set()
    assert all(list((root / "registry").glob(f"{name.replace('.', '/')}*")) for name in OURS.split())
