import asyncio
import gc
import inspect
import os
import re
from pathlib import Path
from tempfile import mkdtemp

import pytest
import trustme
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from registry import create_container
from registry.testing import FaultServer, ManualClock
from tests.faces import AsyncFace, SyncFace

pytest_plugins = ["tests.hangs", "tests.ollama_server", "tests.redis_server"]

NEEDS_SERVER = "needs a real server:"
_OUTSIDE = re.compile(
    r"(MODELREG(?!_TEST)|SPRING|OLLAMA|OPENAI|AZURE|ANTHROPIC|GEMINI|GOOGLE|AWS|OTEL)_.*|.*_(API_KEY|PROXY)",
    re.I,
)


def pytest_configure():
    # Many container images set this, and each process that a test starts would then compile the package anew.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    gc.set_threshold(20_000)  # With Python's own, a fifth of the suite's time is the garbage collector's.


def pytest_collection_finish():
    gc.freeze()


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One more than the cores, since many tests wait for a server or a process."""
    return (os.cpu_count() or 1) + 1


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Runs async tests, since LangChain's carry no marker that a plugin would know them by."""
    if not inspect.iscoroutinefunction(test := pyfuncitem.obj):
        return None
    asyncio.run(test(**{name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}))
    return True


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Where the real servers are promised, as in CI, a test that lacks one fails."""
    report = yield
    if (
        report.skipped
        and NEEDS_SERVER in str(report.longrepr)
        and os.environ.get("MODELREG_TEST_REQUIRE_SERVERS")
    ):
        report.outcome, report.longrepr = "failed", report.longrepr[2]
    return report


@pytest.fixture(scope="session")
def states(tmp_path_factory):
    """Apart from the tests' own folders, since pytest lists all those for each new one."""
    return tmp_path_factory.mktemp("states")


@pytest.fixture(autouse=True)
def _isolated(monkeypatch, tmp_path, states):
    """No test sees the developer's keys, files, state or Ollama, or a cloud's metadata service."""
    for name in list(filter(_OUTSIDE.fullmatch, os.environ)):
        monkeypatch.delenv(name)
    state = Path(mkdtemp(dir=states))
    for name in ("XDG_STATE_HOME", "WIN_PD_OVERRIDE_LOCAL_APPDATA"):
        monkeypatch.setenv(name, str(state))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    with FaultServer() as gone:
        monkeypatch.setenv("OLLAMA_HOST", gone.url)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def one_authority(tmp_path_factory):
    trustme.CA().cert_pem.write_to_path(file := tmp_path_factory.mktemp("tls") / "ca.pem")
    return file


@pytest.fixture(autouse=True)
def _few_certificates(monkeypatch, one_authority):
    """Each SDK client loads the trusted authorities, which takes longer than its test."""
    monkeypatch.setenv("SSL_CERT_FILE", str(one_authority))


@pytest.fixture
def root():
    return Path(__file__).parent.parent


@pytest.fixture
def clock():
    return ManualClock()


@pytest.fixture
def span_exporter(monkeypatch):
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr("opentelemetry.trace.get_tracer_provider", lambda: provider)
    return exporter


@pytest.fixture
def serve():
    """Starts fault servers that stop with the test."""
    started = []

    def start(*args, **options):
        started.append(FaultServer(*args, **options))
        return started[-1]

    yield start
    for server in started:
        server.stop()


@pytest.fixture(params=[SyncFace, AsyncFace], ids=["sync", "async"])
def connect(request, clock):
    """Gives one blocking face over either client, so that each test runs in both modes."""
    faces = []

    def build(settings=None, file=None, **options):
        options = {"settings": {"state": "memory", **(settings or {})}, "clock": clock, **options}
        faces.append(request.param(create_container(file, **options)))
        return faces[-1]

    yield build
    for face in faces:
        face.close()


@pytest.fixture
def real_ollama():
    url = os.environ.get("MODELREG_TEST_OLLAMA")
    if not url:
        pytest.skip(f"{NEEDS_SERVER} set MODELREG_TEST_OLLAMA to an Ollama that has smollm2:135m")
    return url
