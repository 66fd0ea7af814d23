import logging
import random
from contextlib import suppress
from pathlib import Path

import pytest
import yaml

from registry.core.errors import ConfigError
from registry.settings import yaml_nodes

SECRET = "Zq7xK2mPw9vLt4Rb"
EXAMPLES = sorted((Path(__file__).parents[2] / "config").glob("*.yml"))


@pytest.mark.parametrize(
    ("text", "line", "expected"),
    [
        ("layer1:\n  modle: a\n  backup: b", 2, "unknown key 'modle' in 'layer1'. Did you mean 'model'?"),
        ("layer1:\n  fallbacks: [a]", 2, "Did you mean 'backups'?"),
        ("layer1:\n  temperature: 1", 2, "belongs at 'layer1.options.temperature'"),
        ("breaker:\n  zzz: 1", 2, "Valid keys: failure-threshold,"),
        ("models.gpt-4.1.runtme: a", 1, "in 'models.gpt-4.1'. Did you mean 'runtime'?"),
        ("retries: 1\nretries: 1", 2, "'retries' is repeated: it is also at application.yml:1"),
        ("timeout-ms: 1\ntimeoutMs: 2", 2, "'timeout-ms' is repeated"),
        ("layer1: {model: a}\nlayer1: {retries: 1}", 2, "'layer1' is repeated"),
        ("layer1: a\nlayer1.model: b", 2, "'layer1.model' is repeated"),
        ("layer1: a\nspring.ai.security.layer1.model: b", 2, "'layer1.model' is repeated"),
        ("models:\n  a: {}\n  a: {}", 3, "'models.a' is repeated"),
        ("layer1:\n  backups: [a]", 2, "'layer1' has backups but no 'model'"),
        ("layer1:\n  model: a\n  backups[1]: b", 3, "has no item [0]"),
        ("layer1:\n  model: a\n  backup: [b, c]", 3, "Use 'backups'"),
        ("layer1:\n  model: [a, b]", 2, "takes one value"),
        ("layer1:\n  local-only:true", 1, "write 'local-only: VALUE'"),
        ("layer1:\n\tmodel: a", 2, "no tabs"),
        ("layer1:\n\u00a0\u00a0model: a", 2, "no-break space"),
        ("layer1:\n  model: a\n retries: 1", 3, "indentation"),
        ("layer1: {model: a\nlayer2: b", 1, "brackets"),
        ("runtimes:\n  lab: {api-key: ${KEY}}", 2, '{api-key: "${NAME}"}'),
        ("local-only:\u00a0true\nretries: 1", 1, "no-break space"),
        ("```yaml\nretries: 1\n```", 1, "Markdown"),
        ("- a\n- b", 1, "not a list"),
        ("timeout-ms: 30s", 1, "'timeout-ms' should be a whole number"),
        ("timeout-ms: 0", 1, "greater than 0"),
        ("monthly-usd: $1,200", 1, "no currency sign"),
        ("options.presence-penalty: nan", 1, "finite"),
        ("local-only: ture", 1, "true or false"),
        ("stream-recovery: retry", 1, "'error', 'continue' or 'restart'"),
        ("models:\n  a:\n    price: {output: 1}", 3, "'models.a.price.input' is missing"),
        ("gateway.keys.bot.key: ${EMPTY}", 1, "'gateway.keys.bot.key' is missing or empty"),
        ("default-model: ${UNSET}", 1, "needs UNSET, which is not set"),
        ("default-model: ${A", 1, "no closing"),
        ("default-model: ${A:-b}", 1, "Write ${NAME:default}"),
        ("default-model: ${default-model}", 1, "loop"),
        ("monthly-usd: ${EMPTY}", 1, "empty variable"),
        (b"retries: 1\n# caf\xe9\n", 2, "Save the file as UTF-8"),
    ],
)
def test_a_mistake_has_its_line_and_its_fix(refusal, text, line, expected):
    message = refusal(text, EMPTY="")
    assert message.startswith(f"application.yml:{line}: ")
    assert expected in message


def test_mistakes_are_listed_together_up_to_a_limit(refusal):
    lines = refusal("retrys: 1\ntimeout-ms: soon\ndefault-model: ${UNSET}", MODELREG_PROFILE="a").splitlines()
    assert lines[0] == "4 mistakes in the configuration:"
    assert len(lines) == 5
    assert len(refusal("".join(f"key{n}: 1\n" for n in range(500))).splitlines()) == 21


def test_a_file_that_cannot_be_read(refusal, write, tmp_path):
    write("a.yaml", "")
    assert "Did you mean a.yaml?" in refusal(file="a.yml")
    assert refusal(MODELREG_CONFIG="b.yml").startswith(
        f"MODELREG_CONFIG: {tmp_path / 'b.yml'} does not exist"
    )
    assert "is a directory" in refusal(file=tmp_path)
    (tmp_path / "application.yml").symlink_to("gone.yml")
    assert "can't be read" in refusal()


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("A=1\n\nMODELREG_LOCAL_ONLY: true", ".env:3: write NAME=value"),
        (f"MODELREG_API_KEY='{SECRET}", ".env:1: write NAME=value"),
        ("A=1".encode("utf-16"), "Save the file as UTF-8"),
        (b"A=1\n" + "MODELREG_LOCAL_ONLY=true\r\n".encode("utf-16-le"), ".env:2: not UTF-8"),
    ],
)
def test_a_broken_dotenv(refusal, write, content, expected):
    write(".env", content)
    assert expected in refusal()


@pytest.mark.parametrize("loader", [yaml_nodes._Loader, yaml.SafeLoader])
@pytest.mark.parametrize(
    "text",
    [
        "runtimes:\n  lab:\n    api-key:{s}",
        "runtimes:\n  lab:\n    provider: a\n    api-key:{s}\n",
        "runtimes: {{lab: {{api-key:{s}}}}}",
        "runtimes: {{lab: {{apikye:{s}}}}}",
        "runtimes: {{api-key:{s}}}",
        "runtimes: {{lab: {{api-key={s}}}}}",
        "runtimes: {{lab: {{api-key: abc,{s}}}}}",
        "runtimes: {{lab: {{{s}: x}}}}",
        "runtimes: {{lab: {{headers: {{Authorization:Bearer {s}}}}}}}",
        "runtimes.lab.api-key: '{s}",
        "runtimes.lab.api-key: *{s}",
        "runtimes.lab.api-key: &{s}",
        "runtimes.lab.api-key: !{s}",
        "runtimes.lab.api-key: !{s}!x",
        "runtimes.lab.api-key: @{s}@",
        "runtimes.lab.api-key: ${{{s}}}",
        "runtimes.lab.api-key: [{s}]",
        "runtimes.lab.auth: {s}",
        "gateway.keys: {{{s}: alice}}",
        "retries: {s}",
        "{s}",
    ],
)
def test_no_message_holds_a_secret(refusal, monkeypatch, loader, text):
    monkeypatch.setattr(yaml_nodes, "_Loader", loader)
    assert SECRET.lower() not in refusal(text.format(s=SECRET)).lower()


def test_no_repr_or_debug_log_holds_a_secret(configure, caplog, monkeypatch):
    monkeypatch.setenv("PYDANTIC_SETTINGS_DEBUG", "1")
    caplog.set_level(logging.DEBUG)
    text = """
        state: redis://:${S}@cache
        runtimes.lab: {api-key: "${S}", base-url: "http://a:${S}@b", headers.X: "${S}", extra-body.k: "${S}"}
    """
    assert SECRET not in repr(configure(text, S=SECRET)) + caplog.text


def _doubling(first, template):
    return "\n".join([first, *(template.format(n=n + 1, previous=n) for n in range(70))])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        pytest.param("a: " + "[" * 100_000, "nest", id="open brackets"),
        pytest.param("- " * 100_000, "64 levels", id="open lists"),
        pytest.param("a: &a [*a]", "no anchor", id="recursive alias"),
        pytest.param(
            _doubling("a: &a0 x", "a{n}: &a{n} [*a{previous}, *a{previous}]"), "500,000", id="alias bomb"
        ),
        pytest.param(_doubling("a: &a0 x", "a{n}: &a{n} [*a{previous}]"), "64 levels", id="alias tower"),
        pytest.param(
            "default-model: ${x-9}\n" + _doubling("x-0: abc", "x-{n}: " + "${{x-{previous}}}" * 9),
            "65,536",
            id="placeholder bomb",
        ),
        pytest.param("default-model: " + "${A:" * 5000 + "}" * 5000, "16 deep", id="nested defaults"),
        pytest.param("? " + "a." * 600 + "\n: 1", "1024 characters", id="long key"),
        pytest.param("runtimes.a.extra-body." + "a." * 400 + "a: 1", "too deeply", id="deep key"),
        pytest.param("#" * (8 * 1024 * 1024 + 1), "8 MB", id="large file"),
    ],
)
def test_limits(refusal, text, expected):
    assert expected in refusal(text.encode())


def test_code_that_refers_to_itself_is_refused(refusal):
    overrides = {}
    overrides["layer1"] = overrides
    assert refusal(overrides=overrides) == "code: nested more than 64 levels deep."


def test_a_damaged_file_raises_nothing_but_a_config_error(configure):
    rng = random.Random(2)
    pieces = [*b":-[]{}&*!|>'\"#,.\t\n ?@$0\xff"]
    loaded = 0
    for _ in range(400):
        data = bytearray(rng.choice(EXAMPLES).read_bytes())
        for _ in range(rng.randint(1, 4)):
            start = rng.randrange(len(data))
            data[start : start + rng.choice((0, 1, 9))] = rng.choices(pieces, k=rng.randint(0, 2))
        with suppress(ConfigError):
            configure(bytes(data))
            loaded += 1
    assert 0 < loaded < 400


@pytest.mark.parametrize("text", ["weekly-usd: 5", "layer1: {model: a, daily-usd: 5}"])
def test_another_kind_of_budget_is_not_called_a_misspelling(refusal, text):
    message = refusal(text)
    assert "Did you mean" not in message and "daily-usd or monthly-usd" in message
