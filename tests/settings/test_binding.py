from decimal import Decimal
from pathlib import Path

import pytest
from pydantic import SecretStr

from registry.settings.schema import Settings, TierSettings


@pytest.mark.parametrize("key", ["timeout-ms", "timeoutMs", "timeout_ms", "TIMEOUT_MS", "Timeout-Ms"])
def test_keys_are_relaxed(load, key):
    assert load(f"LAYER1: {{{key}: 5}}").layer1.timeout_ms == 5


@pytest.mark.parametrize(
    "text",
    [
        "models: {gpt-4.1: {options: {top-p: 0.5}}}",
        "models: {gpt-4.1.options.top-p: 0.5}",
        "models.gpt-4.1.options.top-p: 0.5",
        "models.gpt-4.1.options: {top-p: 0.5}",
        "models.gpt-4.1: {options.top-p: 0.5}",
        "models[gpt-4.1].options.top-p: 0.5",
        'models: {"[gpt-4.1]": {options.top-p: 0.5}}',
        "models:\n  [gpt-4.1]:\n    options.top-p: 0.5",
    ],
)
def test_dotted_keys_nest_around_a_name_with_a_dot(load, text):
    models = load(text).models
    assert list(models) == ["gpt-4.1"]
    assert models["gpt-4.1"].options.top_p == 0.5


@pytest.mark.parametrize(
    "name", ["qwen2.5:7b", "Qwen/Qwen2.5_Coder", "acme.name", "1.10", "on", "claude[1m]"]
)
def test_model_names_stay_as_typed(load, name):
    assert load(f"models:\n  {name}:\n    runtime: lab").models[name].runtime == "lab"


def test_headers_and_terms_stay_as_typed(load):
    runtime = load("""
        runtimes.lab:
          headers: {X-Team_Id.v2: 007}
          safe-mode.replacements: {Dr. No: someone, "[a.b]": "", unset: }
    """).runtimes["lab"]
    assert runtime.headers == {"X-Team_Id.v2": SecretStr("007")}
    assert runtime.safe_mode.replacements == {"Dr. No": "someone", "a.b": ""}


@pytest.mark.parametrize("value", ["1.10", "0123", "on", "1e3", "12:30", "2024-06-01", "0x1F", "No"])
def test_text_and_secrets_stay_as_typed(load, value):
    settings = load(f"default-model: {value}\nruntimes.lab.api-key: {value}")
    assert settings.default_model == value
    assert settings.runtimes["lab"].api_key == SecretStr(value)


def test_extra_body_has_json_types_and_merges_by_key(load):
    text = """
        runtimes.lab.extra-body:
          top_K: 5
          a.b: [1.5, true, null, "7", on, 0123, {x: -2}]
          template: {think: true, keep: "${N}", empty: {}}
          count: ${N}
        runtimes.lab.extra-body.nested.flag: false
    """
    body = (
        load(text, N="3", MODELREG_RUNTIMES__LAB__EXTRA_BODY__TEMPLATE__THINK="false")
        .runtimes["lab"]
        .extra_body
    )
    assert body == {
        "top_K": 5,
        "a.b": [1.5, True, None, "7", "on", "0123", {"x": -2}],
        "template": {"think": False, "keep": "3", "empty": {}},
        "count": 3,
        "nested": {"flag": False},
    }


@pytest.mark.parametrize(
    "backups",
    [
        "backups: [b, c]",
        "backups: [{model: b}, c]",
        "backups: b, c",
        "backups: ${LIST}",
        "backup: b\n  backups: c",
        "backup: {model: b}\n  backups: {model: c}",
        "backups[1]: c\n  backups[0].model: b",
    ],
)
def test_backups_in_every_form(load, backups):
    assert load(f"layer1:\n  model: a\n  {backups}", LIST="b, c").layer1.chain == ("a", "b", "c")


def test_a_layer_can_be_just_a_name(load):
    assert load("layer1: qwen2.5:7b").layer1.chain == ("qwen2.5:7b",)


@pytest.mark.parametrize("base", ["backup: cloud", "backups: [cloud, other]"])
@pytest.mark.parametrize(
    ("name", "value", "chain"),
    [
        ("BACKUPS", "x", ("a", "x")),
        ("BACKUPS", '["x", "y"]', ("a", "x", "y")),
        ("BACKUPS", "[]", ("a",)),
        ("BACKUPS__0__MODEL", "x", ("a", "x")),
        ("BACKUP", "x", ("a", "x")),
    ],
)
def test_a_later_source_replaces_all_backups(load, base, name, value, chain):
    assert load(f"layer1: {{model: a, {base}}}", **{f"MODELREG_LAYER1__{name}": value}).layer1.chain == chain


def test_a_stop_text_keeps_its_commas_and_spaces(load):
    assert load('options.stop: ", "').options.stop == (", ",)
    assert load('options.stop: ["\\n"]').options.stop == ("\n",)
    assert load("", MODELREG_OPTIONS__STOP="[INST],END").options.stop == ("[INST]", "END")


def test_choices_in_any_case(load):
    settings = load("fail-over-on: [Content-Filter, AUTHENTICATION]\nstream-recovery: Restart")
    assert settings.fail_over_on == ("content_filter", "authentication")
    assert settings.stream_recovery == "restart"


@pytest.mark.parametrize("text", ["", "# nothing\n", "---\n", "layer1:\nbreaker: {}\nmodels:\nretries: ~"])
def test_empty_means_unset(load, text):
    assert load(text).model_dump() == Settings().model_dump()


@pytest.mark.parametrize("empty", ["", "null", '""', "${UNSET:}"])
def test_an_empty_value_cannot_switch_a_guard_off(load, write, empty):
    write(".env", "MODELREG_LOCAL_ONLY=")
    text = f"local-only: true\nmonthly-usd: 5\n---\nlocal-only: {empty}\nmonthly-usd: {empty}"
    settings = load(text, overrides={"local_only": None}, MODELREG_MONTHLY_USD=" ")
    assert (settings.local_only, settings.monthly_usd) == (True, 5)


def test_an_empty_key_or_list_is_kept(load):
    settings = load("""
        runtimes.lab.api-key: earlier
        gateway.keys.bot: {key: k, layers: []}
        ---
        runtimes.lab.api-key: ${KEY:}
    """)
    assert settings.runtimes["lab"].api_key == SecretStr("")
    assert settings.gateway.keys["bot"].layers == ()


def test_anchors_and_merge_keys(load):
    settings = load("""
        x-patient: &patient {timeout-ms: 9, retries: 2}
        x-private: &private {local-only: yes, retries: 3}
        layer1: {<<: [*patient, *private], model: &small a, timeout-ms: 1}
        layer2: {<<: *private, model: b, backups: [*small]}
    """)
    assert (settings.layer1.timeout_ms, settings.layer1.retries, settings.layer1.local_only) == (1, 2, True)
    assert (settings.layer2.chain, settings.layer2.retries) == (("b", "a"), 3)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("${A}", "a #b"),
        ("${UNSET:qwen2.5:7b}", "qwen2.5:7b"),
        ("${UNSET:${ALSO:${A}}}!", "a #b!"),
        ("${A:${UNSET}}", "a #b"),
        ("${EMPTY:fallback}", "fallback"),
        ("${TRICKY}", "${A}"),
        ("\\${A} $A", "${A} $A"),
        ("${layer1.model}", "from-variable"),
        ("${layer2.model}", "a #b"),
        ("${RETRIES:x}", "x"),
    ],
)
def test_placeholders(load, text, expected):
    text = f"retries: 1\nlayer1.model: one\nlayer2.model: ${{A}}\ndefault-model: {text}"
    settings = load(text, A="a #b", EMPTY="", TRICKY="${A}", MODELREG_LAYER1__MODEL="from-variable")
    assert settings.default_model == expected


def test_an_overridden_placeholder_need_not_resolve(load):
    assert load("layer1.model: ${UNSET}", MODELREG_LAYER1__MODEL="${AS_IS}").layer1.model == "${AS_IS}"


def test_code_takes_python_values_and_is_never_expanded(configure, tmp_path):
    configuration = configure(
        "layer1: {model: a, retries: 1}",
        overrides={
            "layer1.timeoutMs": 5,
            "layer2": TierSettings(model="${B}", local_only=True),
            "monthly-usd": Decimal("0.10"),
            "state": Path("calls.db"),
            "runtimes": {"lab": {"api_key": SecretStr("k"), "extra_body": {"n": 1, "s": "1"}}},
        },
    )
    settings = configuration.settings
    assert (settings.layer1.model, settings.layer1.retries, settings.layer1.timeout_ms) == ("a", 1, 5)
    assert (settings.layer2.model, settings.layer2.local_only) == ("${B}", True)
    assert settings.monthly_usd == Decimal("0.10")
    assert settings.state == SecretStr(str(tmp_path / "calls.db"))
    assert settings.runtimes["lab"].api_key == SecretStr("k")
    assert settings.runtimes["lab"].extra_body == {"n": 1, "s": "1"}
    assert configuration.origin("layer1", "timeout_ms") == "code"


def test_origins(configure, write):
    write(".env", "A=1\n\nMODELREG_RETRIES=1")
    configuration = configure("\n# x\nlayer1:\n  model: a\n  timeout-ms: 1", MODELREG_LAYER1__TIMEOUT_MS="2")
    assert configuration.origin("layer1", "model") == "application.yml:3"
    assert configuration.origin("layer1", "retries") == "application.yml:2"
    assert configuration.origin("layer1", "timeout_ms") == "MODELREG_LAYER1__TIMEOUT_MS"
    assert configuration.origin("retries") == ".env:3 (MODELREG_RETRIES)"
    assert configuration.origin("breaker") == "default"


def test_settings_made_directly_ignore_the_environment(monkeypatch):
    monkeypatch.setenv("RETRIES", "7")
    assert Settings().retries is None


def test_ten_thousand_models(load):
    entries = (f"  m{n}.5:7b: {{<<: *usual, aliases: [a{n}]}}\n" for n in range(10_000))
    models = load("x-usual: &usual {runtime: lab}\nmodels:\n" + "".join(entries)).models
    assert len(models) == 10_000
    assert (models["m9999.5:7b"].runtime, models["m9999.5:7b"].aliases) == ("lab", ("a9999",))


def test_a_model_with_no_settings_is_still_declared(load):
    assert list(load("models:\n  qwen2.5:7b:\n  gpt-4.1: {}").models) == ["qwen2.5:7b", "gpt-4.1"]
