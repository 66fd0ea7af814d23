"""`identifier-rules.find`. Every person here is invented."""

import json
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
from click.testing import CliRunner

import registry
from registry import ExecutionContext, Message
from registry.cli import main
from registry.privacy.identifiers import finder, name_models
from tests.advisors.support import echo, fleet, prompts
from tests.clinical_notes import notes


def finding(cloud, find="clinical", local=None, **rules):
    return fleet(cloud, local, **{"identifier-rules": {"find": find, **rules}})


@pytest.fixture
def cloud(serve):
    return serve().always(echo)


@pytest.fixture
def libraries():
    if not find_spec("transformers"):
        pytest.skip("needs a real server: the `clinical` extra")


@pytest.fixture
def model(libraries, cloud):
    try:
        container = registry.create_container(settings=finding(cloud))
    except registry.ConfigError as error:
        pytest.skip(f"needs a real server: {error}")
    return name_models.require_name_model(container.registry().snapshot())


@pytest.mark.parametrize("language", ["english", "korean"])
def test_a_discharge_note_leaves_with_its_doses_and_no_identifier(model, connect, cloud, language):
    note, client = notes(language)[0], connect(finding(cloud))
    with client.stream(note.text) as stream:
        assert "".join(stream) == note.text
    [sent] = prompts(cloud)
    words = [word for each in note.identifiers for word in each.replace(",", "").split() if len(word) > 2]
    assert [each for each in (*note.identifiers, *words) if each in sent] == []
    assert [each for each in note.needed if each not in sent] == []
    assert client.container.explainer().explain(ExecutionContext(), note.text).candidates[0].would_send == [
        sent
    ]


@pytest.mark.parametrize(
    ("text", "sent"),
    [
        ("Ann Wilson has Wilson's disease.", "[NAME_1] has [NAME_1B]'s disease."),
        ("Addison's disease, a Wells score of 4, the SPRINT trial and Lasix 20 mg.", None),
        ("The patient came back from Kenya in 2019, and was seen at the ICU.", None),
        ("Maria takes 5 mg. Pedro has dementia.", "[NAME_1] takes 5 mg. [NAME_2] has dementia."),
        ("Dr. Ward saw Isabella and J. Davis.", "Dr. [NAME_1] saw [NAME_2] and [NAME_3]."),
        ("The patient Mary-Anne O'Neil has E. coli.", "The patient [NAME_1] has E. coli."),
        ("Remind Jane Roe, MRN 0048291.", "Remind [NAME_1], MRN [RECORD_NUMBER_1]."),
        ("Email Priya Natarajan, DOB 1/2/1950.", "Email [NAME_1], DOB [BIRTH_DATE_1]."),
        ("Hope Ann Miller called.", "[NAME_1] called."),
        ("Seen at Mercy Hospital in Toledo, OH 43608.", "Seen at [PLACE_1]."),
        (
            "김민준은 크론병으로 아스피린을 복용한다. 민준씨가",
            "[NAME_1]은 크론병으로 아스피린을 복용한다. [NAME_1B]씨가",
        ),
        (
            "필요시 경구로 500 mg, 부산 해운대구 센텀로 45, 3층에 산다",
            "필요시 경구로 500 mg, [PLACE_1]에 산다",
        ),
    ],
)
def test_names_and_places_are_told_from_medical_words(model, cloud, text, sent):
    registry.create_container(settings=finding(cloud)).client().chat(text)
    assert prompts(cloud) == [sent or text]


def test_a_kind_that_is_named_alone_is_the_only_one_found(model, cloud):
    text = "Ann Whitlock lives in Toledo since May 3, 2024."
    for kind in ("names", "places"):
        registry.create_container(settings=finding(cloud, [kind])).client().chat(text)
    assert prompts(cloud) == [text.replace("Ann Whitlock", "[NAME_1]"), text.replace("Toledo", "[PLACE_1]")]


def test_no_name_is_lost_between_the_windows_of_a_long_text(model, cloud):
    names = [f"{given} {family}" for given in ("Ann", "Omar") for family in ("Whitlock", "Brandt", "Silva")]
    text = "".join(f"{'1, 2; ' * 80}then {name} left. " for name in names)
    rules = finder.Rules((), {}, ["names"], model)
    steps = rules.search_for_names(text, "")
    with pytest.raises(StopIteration) as done:
        while True:
            next(steps)
    assert list(dict.fromkeys(text[span.start : span.end] for span in done.value.value)) == names


def test_past_the_limit_a_request_stays_local_and_old_turns_do_not_count(
    model, connect, serve, cloud, monkeypatch
):
    monkeypatch.setattr(finder, "MOST_FOR_THE_MODEL", 100)
    client, text = connect(finding(cloud, local=serve())), "A short line of text. " * 3
    history = [Message("user", text), Message("assistant", "Yes"), Message("user", f"{text}More.")]
    assert [client.chat(each).model_id for each in (history, text, history)] == ["local", "cloud", "cloud"]


def test_a_model_that_fails_stops_the_call(model, connect, cloud):
    shutil.copytree(model, "broken", ignore=shutil.ignore_patterns("*.safetensors"))
    Path("broken/model.safetensors").write_text("cut short")
    with pytest.raises(registry.ConfigError, match="the request was not sent"):
        connect(finding(cloud, **{"model-folder": "broken"})).chat("Ann Whitlock came")
    assert not cloud.requests


def test_a_missing_model_fails_at_the_start_with_the_command_that_fetches_it(libraries, cloud):
    settings = finding(cloud, **{"model-folder": "models"})
    with pytest.raises(registry.ConfigError, match="is missing"):
        registry.create_container(settings=settings)
    Path("modelreg.yml").write_text(json.dumps(settings))
    result = CliRunner().invoke(main, ["--config", "modelreg.yml", "check"])
    assert result.exit_code == 2
    assert "hf download dslim/distilbert-NER" in result.output


@pytest.mark.parametrize(
    ("find", "hidden", "kept"),
    [
        (
            "dates",
            [
                *(
                    "March 3rd, 2024",
                    "3 Mar 2024",
                    "03-Feb-26",
                    "2024-03-05",
                    "5.3.2024",
                    "3/5/24",
                    "Jan '23",
                ),
                *(
                    "July 2022",
                    "2024년 3월 5일",
                    "3월 5일",
                    "2024. 3. 5",
                    "20240305",
                    "92-year-old",
                    "aged 101",
                ),
                *("95세", "last Tuesday"),
            ],
            [
                "in 2019",
                "89-year-old",
                "pain 7/10",
                "5/10/20 mg",
                "BP 120/80",
                "may 5 more",
                "v1.2.24",
                "99 F",
                "3개월",
            ],
        ),
        (
            "record-numbers",
            ["AB-123456", "00482913", "https://example.org/p/7", "12가 3456", "00:1A:2B:3C:4D:5E"],
            [
                "NCT01234567",
                "platelets 250000",
                "1200000 units",
                "E11.9",
                "COVID-19",
                "1798761600123",
                "2024-03-05",
            ],
        ),
    ],
)
def test_dates_and_record_numbers_need_no_model(cloud, monkeypatch, find, hidden, kept):
    monkeypatch.setattr(name_models, "find_spec", lambda name: None)
    client = registry.create_container(settings=finding(cloud, find)).client()
    client.chat("; ".join([*hidden, *kept]))
    sent = prompts(cloud)[0].split("; ")
    assert [each for each in sent if not (each[0] == "[" and each[-1] == "]")] == kept
    with pytest.raises(registry.ConfigError, match="'clinical' extra"):
        registry.create_container(settings=finding(cloud))
