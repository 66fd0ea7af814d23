import json
import random
import unicodedata

import pytest

from registry import ConfigError
from registry.routing.policy import load_policy
from tests.routing.support import write_policy


@pytest.fixture
def path(tmp_path):
    return write_policy(tmp_path / "policy.json", "prove 증명", weak_model="small", strong_model="big")


@pytest.mark.parametrize(
    ("prompt", "hard"),
    [
        ("PROVE it!", True),
        ("이 정리를 증명해 주세요", True),
        (unicodedata.normalize("NFD", "증명하라"), True),
        ("text " * 100_000 + "Now prove it.", True),
        ("“Ｐrove”\u00a0it", True),
        ("Approve it", False),
        ("", False),
        ("\ud800 half a pair", False),
    ],
    ids=range(8),
)
def test_a_router_reads_words_however_they_are_written(path, prompt, hard):
    policy = load_policy(path)
    assert policy.needs_strong(policy.score(prompt)) is hard


def test_a_cascade_that_reads_confidence_keeps_no_answer_without_one(tmp_path):
    policy = load_policy(write_policy(tmp_path / "p.json", "unsure", "cascade", uses_confidence=True))
    cases = [("Paris", 0.9), ("I am unsure", 0.9), ("Paris", None)]
    assert [policy.needs_strong(policy.score("unsure?", *case)) for case in cases] == [False, True, True]


def test_it_is_refused_in_another_place_or_for_other_models(path, tmp_path):
    policy = load_policy(path)
    assert policy.refusal("router", "small", "big") is None
    assert "routing.policy" in policy.refusal("cascade", "small", "big")
    assert "small as the weak model" in policy.refusal("router", "tiny", "big")
    assert "huge" in policy.refusal("router", "small", "huge")
    assert load_policy(write_policy(tmp_path / "any.json")).refusal("router", "tiny", "huge") is None


def test_a_file_that_an_editor_saved_again_is_the_same_policy(path):
    before = load_policy(path)
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), "utf-8-sig", newline="\r\n")
    assert load_policy(path) == before


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"modelreg_policy": 2, "new": 1}, "has format 2"),
        ({"threshold": "high"}, "threshold"),
        ({"kind": "cascade"}, "10 measures"),
        ({"treshold": 1}, "treshold"),
    ],
)
def test_a_wrong_file_is_refused_with_the_cause(path, change, cause):
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ConfigError, match=cause):
        load_policy(path)


def test_a_missing_or_damaged_file_raises_nothing_but_a_config_error(path):
    with pytest.raises(ConfigError, match="can't be read"):
        load_policy("missing.json")
    whole, dice = path.read_bytes(), random.Random(0)
    for _ in range(100):
        path.write_bytes(whole[: dice.randrange(len(whole) - 2)] + dice.randbytes(1))
        with pytest.raises(ConfigError, match="is not a policy"):
            load_policy(path)
