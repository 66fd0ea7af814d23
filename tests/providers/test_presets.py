import re
import subprocess
import sys

import pytest

from registry.core.errors import ConfigError
from registry.providers import presets
from tests.providers.support import ask, encode

NAMES = [provider.name for provider in presets._PRESETS]


@pytest.fixture
def install(tmp_path, monkeypatch):
    def add(source):
        (tmp_path / "acme_modelreg.py").write_text(source)
        info = tmp_path / "acme-1.dist-info"
        info.mkdir()
        (info / "METADATA").write_text("Name: acme\nVersion: 1\n")
        (info / "entry_points.txt").write_text("[modelreg.providers]\nacme = acme_modelreg:provider\n")
        monkeypatch.syspath_prepend(tmp_path)
        presets._entry_points.cache_clear()

    yield add
    sys.modules.pop("acme_modelreg", None)
    presets._entry_points.cache_clear()


@pytest.mark.parametrize("name", NAMES)
def test_every_preset_has_a_working_codec_and_is_documented(name, root):
    assert b"Hello" in encode(name, ask())[1].body
    assert f"| `{name}` |" in (root / "docs" / "providers.md").read_text(encoding="utf-8")


def test_price_sources_are_known_to_the_price_table():
    from genai_prices.data import providers

    assert {presets.find_provider(name).price_source for name in NAMES} - {None} <= {p.id for p in providers}


@pytest.mark.parametrize(
    ("typed", "name"), [("OpenAI", "openai"), ("Llama.cpp", "llamacpp"), ("google", "gemini")]
)
def test_a_provider_is_found_in_any_spelling(typed, name):
    assert presets.find_provider(typed).name == name
    assert presets.find_provider(f"{typed}x") is None


def test_a_built_in_is_found_without_a_codec_or_a_scan_of_packages():
    code = (
        "import sys; from registry.providers import presets; presets.find_provider('openai');"
        "print(presets._entry_points.cache_info().misses, 'registry.providers.openai.codec' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["0", "False"]


def test_the_documented_third_party_provider_works(install, connect, serve, root, monkeypatch):
    page = (root / "docs" / "providers.md").read_text(encoding="utf-8")
    install(re.search(r"```python\n(# acme_modelreg.py.*?)```", page, re.DOTALL)[1])
    monkeypatch.setenv("ACME_API_KEY", "acme-key")
    server = serve("From Acme")
    client = connect({"layer1": {"model": "acme/rocket"}, "runtimes": {"acme": {"base-url": server.url}}})
    assert client.chat("Hello", seed=1).text == "From Acme"
    (request,) = server.requests
    assert (request.headers["x-acme-key"], "seed" in request.body) == ("acme-key", False)
    assert "acme" in presets.provider_names()


@pytest.mark.parametrize("source", ["provider = 3", "import absent_package"])
def test_a_broken_entry_point_is_named(install, source):
    install(source)
    with pytest.raises(ConfigError, match="acme_modelreg:provider"):
        presets.find_provider("acme")
