import os
from itertools import combinations

import pytest
from pydantic import SecretStr

from registry.settings.schema import Settings
from registry.settings.source import ConfigSource

CONDITIONAL = "default-model: base\n---\nspring.config.activate.on-profile: {}\ndefault-model: matched"


def test_later_sources_win(load, write):
    keys = ["failure-threshold", "recovery-timeout-ms", "success-threshold", "half-open-max-calls"]
    names = [f"MODELREG_BREAKER__{key.upper().replace('-', '_')}" for key in keys]
    write("application-prod.yml", "\n".join(f"breaker.{key}: 2" for key in keys))
    write(".env", "\n".join(f"{name}=3" for name in names[1:]))
    settings = load(
        "retries: 1\n" + "\n".join(f"breaker.{key}: 1" for key in keys),
        profiles="prod",
        overrides={"breaker": {keys[3]: 5}},
        **dict.fromkeys(names[2:], "4"),
    )
    assert [settings.retries, *settings.breaker.model_dump().values()] == [1, 2, 3, 4, 5]


def test_search_order(configure, write):
    nothing = configure(STATE="CA", MODELS="x")
    assert (nothing.file, nothing.settings.model_dump()) == (None, Settings().model_dump())
    for name in ("application.yaml", "application.yml", "config/application.yaml", "config/application.yml"):
        assert write(name, "") == configure().file
    write(".env", "MODELREG_CONFIG=a.yml")
    assert write("a.yml", "") == configure().file
    assert write("b.yml", "") == configure(MODELREG_CONFIG="b.yml").file
    assert write("c.yml", "") == configure(file="c.yml", MODELREG_CONFIG="b.yml").file


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_is_saved(load, encoding, newline):
    assert load(f"layer1:  {newline}{newline}  model: café{newline}".encode(encoding)).layer1.model == "café"


def test_paths_start_from_the_directory_at_construction(write, tmp_path, monkeypatch):
    write("config/application.yml", "state: calls.db\nruntimes.lab.ca-file: ca.pem")
    source = ConfigSource(environ={})
    monkeypatch.chdir(tmp_path / "config")
    settings = source.load().settings
    assert settings.state == SecretStr(str(tmp_path / "calls.db"))
    assert settings.runtimes["lab"].ca_file == str(tmp_path / "ca.pem")


@pytest.mark.parametrize("state", ["memory", "redis://:pw@cache:6379/0"])
def test_a_state_that_is_no_path_is_left_alone(load, state):
    assert load(f"state: {state}").state == SecretStr(state)


@pytest.mark.parametrize(
    ("condition", "profiles", "matches"),
    [
        ("prod", "prod", True),
        ("prod", "dev", False),
        ("default", "", True),
        ("default", "dev", False),
        ("'!prod'", "", True),
        ("'!prod'", "prod", False),
        ("prod & eu", "prod", False),
        ("prod & eu", "eu, prod", True),
        ("prod & !(eu | us)", "prod,us", False),
        ("(prod & eu) | dev", "dev", True),
        ("dev, prod", "prod", True),
        ("[dev, prod]", "prod", True),
    ],
)
def test_conditions(load, condition, profiles, matches):
    settings = load(CONDITIONAL.format(condition), SPRING_PROFILES_ACTIVE=profiles)
    assert settings.default_model == ("matched" if matches else "base")


@pytest.mark.parametrize(
    "condition", ["a & b | c", "(a", "a)", "a b", "a &", "", "!prod", "'" + "!" * 5000 + "a'"]
)
def test_a_malformed_condition_is_refused(refusal, condition):
    assert refusal(CONDITIONAL.format(condition)).startswith("application.yml:3: 'on-profile'")


def test_who_chooses_the_profiles(configure, write):
    for name in "abcd":
        write(f"application-{name}.yaml", f"default-model: {name}")
    write("application.yml", "spring.profiles.active: ${STAGE:a}")
    assert configure().settings.default_model == "a"
    write(".env", "SPRING_PROFILES_ACTIVE=b")
    assert configure().profiles == ("b",)
    write(".env", "SPRING_PROFILES_ACTIVE=b\nMODELREG_PROFILES=c")
    assert configure(MODELREG_PROFILES="").profiles == ("c",)
    assert configure(profiles=["d", "a"]).settings.default_model == "a"


def test_groups_and_includes(configure, write):
    write("application-private.yml", "local-only: true")
    text = "spring.profiles: {include: common, group: {prod: [private, prod]}}"
    configuration = configure(text, profiles="prod")
    assert (configuration.profiles, configuration.settings.local_only) == (
        ("common", "prod", "private"),
        True,
    )


def test_a_document_for_a_platform(load):
    text = "spring.config.activate.on-cloud-platform: kubernetes\nretries: 2"
    assert (load(text).retries, load(text, KUBERNETES_SERVICE_HOST="x").retries) == (None, 2)


def test_a_profile_that_matches_nothing_is_refused(refusal, write):
    write("application-private.yml", "local-only: true")
    assert "Did you mean 'private'?" in refusal(CONDITIONAL.format("prod"), profiles="privat")
    assert refusal(MODELREG_PROFILES="live").startswith("MODELREG_PROFILES: profile 'live' matches nothing")
    assert "profile names are" in refusal(profiles="../private")


def test_dotenv_files(configure, write):
    write("app/.env", "\ufeffA=parent\r\nB=parent\r\nC=parent\r\nnot a setting\r\nPORT")
    write("app/config/.env", "export B='beside #1'\nC=beside")
    write(".env", "C=${HOME}\nD=file")
    configuration = configure(
        file=write("app/config/x.yml", "default-model: ${A},${B},${C},${D}"), D="process"
    )
    assert configuration.settings.default_model == "parent,beside #1,${HOME},process"
    assert configuration.environ["A"] == "parent"
    assert "A" not in os.environ


def test_a_virtual_environment_named_dotenv_is_ignored(load, write):
    write(".env/pyvenv.cfg", "")
    assert load("retries: 1").retries == 1


def test_variables_find_names_in_any_spelling(load):
    settings = load(
        "layer1: {model: qwen2.5:7b, backups: [GPT-4.1]}\nruntimes.GPU-box.provider: ollama",
        MODELREG_MODELS__QWEN2_5_7B__MONTHLY_USD="1",
        MODELREG_MODELS__GPT41__ALIASES="a,b",
        MODELREG_RUNTIMES__GPU_BOX__BASE_URL="http://a:1, http://b:1",
        MODELREG_RUNTIMES__NEW__HEADERS__X_TEAM="blue",
    )
    assert (settings.models["qwen2.5:7b"].monthly_usd, settings.models["GPT-4.1"].aliases) == (1, ("a", "b"))
    assert settings.runtimes["GPU-box"].base_url == (SecretStr("http://a:1"), SecretStr("http://b:1"))
    assert settings.runtimes["new"].headers == {"x-team": SecretStr("blue")}


def test_an_empty_variable_declares_nothing(load):
    assert load(MODELREG_RUNTIMES__LAB__BASE_URL="", MODELREG_LAYER1__MODEL="").model_fields_set == set()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("MODELREG_LAYER1__MODLE", "Did you mean 'model'?"),
        ("MODELREG_LAYR1__MODEL", "Did you mean 'layer1'?"),
        ("MODELREG_LAYER1_MODEL", "MODELREG_LAYER1__MODEL"),
        ("MODELREG_LOCAL_ONYL", "MODELREG_LOCAL_ONLY"),
        ("MODELREG_PROFILE", "MODELREG_PROFILES"),
        ("MODELREG_RETRIES", "whole number"),
        ("MODELREG_MODELS__AB__RUNTIME", "several names"),
        ("MODELREG_BASE_URL__X", "unknown key"),
        ("SPRING_AI_SECURITY_LAYER1_MODLE", "Did you mean 'model'?"),
    ],
)
def test_a_wrong_variable_is_named(refusal, name, expected):
    message = refusal("models: {a.b: {}, a-b: {}}", **{name: "x"})
    assert message.startswith(f"{name}: ")
    assert expected in message


def test_variables_that_are_not_settings(load):
    names = ("SAFE_MODE", "RECEIPT_KEY", "TEST_A__B", "SERVICE_HOST", "GATEWAY_PORT", "LAYER1_MODEL", "MODEL")
    settings = load(
        "layer1: ${MODELREG_LAYER1_MODEL}${MODELREG_MODEL}", **{f"MODELREG_{n}": "x" for n in names}
    )
    assert settings.model_dump(exclude_unset=True) == {"layer1": {"model": "xx"}}


@pytest.mark.parametrize(
    ("address", "given", "provider"),
    [
        ("http://gpu:8000/v1", "", "openai"),
        ("http://gpu:11434/", "", "ollama"),
        ("http://gpu:11434/v1", "", "ollama"),
        ("http://gpu:11434", "anthropic", "anthropic"),
    ],
)
def test_a_server_a_model_and_a_key_are_enough(load, address, given, provider):
    settings = load(
        MODELREG_BASE_URL=address, MODELREG_MODEL="a.name", MODELREG_API_KEY="k", MODELREG_PROVIDER=given
    )
    runtime = settings.runtimes["default"]
    assert (runtime.provider, runtime.base_url, runtime.api_key) == (
        provider,
        (SecretStr(address),),
        SecretStr("k"),
    )
    assert (settings.default_model, settings.models["a.name"].runtime) == ("a.name", "default")


def test_a_model_alone(load):
    assert load(MODELREG_MODEL="m").model_dump(exclude_unset=True) == {"default_model": "m"}
    assert load(MODELREG_MODEL="m", OPENAI_BASE_URL="http://gpu/v1").models["m"].runtime == "openai"


def test_an_ambient_openai_address_never_moves_a_file_s_model(load):
    settings = load(
        "models.m.runtime: ollama", MODELREG_MODEL="m", OPENAI_BASE_URL="https://cloud.example/v1"
    )
    assert (settings.default_model, settings.models["m"].runtime) == ("m", "ollama")


def test_half_of_the_short_way_says_what_is_missing(refusal):
    assert "MODELREG_MODEL" in refusal(MODELREG_BASE_URL="http://gpu/v1")
    assert "MODELREG_BASE_URL" in refusal(MODELREG_MODEL="m", MODELREG_API_KEY="k")


@pytest.mark.parametrize(
    "name", ["application.yml", "application-prod.yml", ".env", "config/application.yml"]
)
def test_the_stamp_changes_with_each_file_that_counts(write, name):
    write("application.yml", "retries: 1")
    source = ConfigSource(environ={"SPRING_PROFILES_ACTIVE": "prod"})
    before = source.stamp()
    source.load()
    write("application-dev.yml", "")
    assert source.stamp() == before
    write(name, "# edited\n")
    assert source.stamp() != before


def test_the_stamp_follows_a_swapped_link_and_a_profile_that_the_file_chose(write, tmp_path):
    link = tmp_path / "application.yml"
    link.symlink_to(write("one/a.yml", "retries: 1"))
    source = ConfigSource(environ={})
    before = source.stamp()
    link.unlink()
    link.symlink_to(write("two/a.yml", "spring.profiles.active: prod"))
    assert source.stamp() != before
    assert source.load().file == link
    before = source.stamp()
    write("application-prod.yml", "")
    assert source.stamp() != before


def test_a_preview_serves_the_next_load_unless_something_changed(write):
    write("application.yml", "retries: 1")
    source = ConfigSource(environ=(environ := {}))
    first = source.preview()
    assert source.load() is first and source.load() is not first
    source.preview()
    write("application.yml", "retries: 10")
    assert source.load().settings.retries == 10
    source.preview()
    environ["MODELREG_RETRIES"] = "3"
    assert source.load().settings.retries == 3


@pytest.mark.parametrize("name", ["app/config/application.yml", "app/models.yml"])
def test_a_files_relative_state_is_the_same_from_any_working_directory(write, tmp_path, name):
    write(name, "state: calls.db")
    assert ConfigSource(name, environ={}).load().settings.state == SecretStr(str(tmp_path / "app/calls.db"))
    from_variable = ConfigSource(name, environ={"MODELREG_STATE": "calls.db"}).load()
    assert from_variable.settings.state == SecretStr(str(tmp_path / "calls.db"))


@pytest.mark.parametrize(
    ("order", "imports", "environ"),
    [
        # The two profiles of a group of locations alternate.
        ("application config/application application-a config/application-a application-b", {}, {}),
        # What the environment adds wins over the application's own profiles.
        (
            "application application-b ops/application ops/application-a site site-a",
            {},
            {"SPRING_CONFIG_IMPORT": "file:site.yml", "SPRING_CONFIG_ADDITIONAL_LOCATION": "ops/"},
        ),
        # Spring Boot's manual has these two, on location groups.
        ("x/application-b y/application-a y/application-b", {}, {"SPRING_CONFIG_IMPORT": "x/,y/"}),
        ("y/application-a x/application-b y/application-b", {}, {"SPRING_CONFIG_IMPORT": "x/;y/"}),
        ("application x y application-a application-b x-a x-b y-a", {"application": "x.yml, y.yml"}, {}),
        ("application-a x x-b y application-b", {"application-a": "x.yml", "x-b": "y.yml"}, {}),
        ("application x y both", {"application": "x.yml, y.yml", "x": "both.yml", "y": "both.yml"}, {}),
    ],
)
def test_files_merge_in_spring_boot_s_order(load, write, order, imports, environ):
    """Each two files share a key, which the later one must win."""
    names = order.split()
    pairs = list(combinations(range(len(names)), 2))
    for place, name in enumerate(names):
        lines = [
            f"task-types.t{first}x{second}: {place + 1}"
            for first, second in pairs
            if place in (first, second)
        ]
        write(f"{name}.yml", "\n".join([*lines, f"spring.config.import: {imports.get(name, '')}"]))
    expected = {f"t{first}x{second}": second + 1 for first, second in pairs}
    assert load(SPRING_PROFILES_ACTIVE="a,b", **environ).task_types == expected
