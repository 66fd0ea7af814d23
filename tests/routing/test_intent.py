import pytest

from registry import ExecutionContext, Intent
from registry.routing.intent import RuleBasedClassifier
from registry.settings.schema import IntentSettings
from registry.testing import ScriptedModel


@pytest.mark.parametrize(
    ("prompt", "name"),
    [
        ("What is the capital of France?", "question"),
        ("LIST the planets", "question"),
        ("listen to this", "unknown"),
        ("Translate this, then analyze its tone", "analysis"),
        ("What is wrong with this Python function?", "code"),
        ("이 문서를 요약해 주세요", "summary"),
        ("요약하고 원인을 분석해줘", "analysis"),
        ("SQL을 고쳐줘", "code"),
        ("What is going on? " + "The log repeats. " * 50, "unknown"),
    ],
)
def test_the_hardest_match_wins_and_doubt_goes_up(prompt, name):
    intent = RuleBasedClassifier({}).classify(prompt)
    assert intent == Intent(name, 1 if name in ("question", "summary") else 2)


def routed(connect, **routing):
    beans = {"easy": ScriptedModel("x"), "hard": ScriptedModel("x")}
    return connect({"layer1": "easy", "layer2": "hard", "intent-routing": routing}, chat_models=beans)


def source(client, prompt, **context):
    return client.chat(prompt, ExecutionContext(**context)).metadata["modelSelectionSource"]


def test_it_is_opt_in_and_only_for_requests_that_name_nothing(connect):
    assert source(routed(connect), "Prove it") == "primary_chat_model"
    client = routed(connect, enabled=True, intents={"greeting": {"tier": 1, "words": ["good morning"]}})
    assert (source(client, "Prove it"), client.chat("Prove it").model_id) == ("intent:reasoning", "hard")
    assert (source(client, "Good  morning"), client.chat("Good morning").model_id) == (
        "intent:greeting",
        "easy",
    )
    assert source(client, "Prove it", tier=1) == "tier:1"
    assert source(client, "Prove it", preferred_model="easy") == "explicit_model"


def test_the_classifier_is_replaceable(connect):
    class ByLength:
        def classify(self, prompt):
            return Intent("short", 1) if len(prompt) < 20 else Intent("long", 2)

    client = routed(connect, enabled=True)
    client.container.intent_classifier.override(ByLength())
    assert source(client, "Prove it") == "intent:short"


@pytest.mark.parametrize(
    ("prompt", "name"),
    [
        ("Use C++ here", "code"),
        ("see ```x```", "code"),
        ("my_script or 코code", "unknown"),
        ("TL;DR please", "summary"),
        ("ein Café\n au lait", "own"),
        ("décafé au lait", "unknown"),
        ("CT를 판독해", "own"),
        ("ПРИВЕТ", "own"),
    ],
)
def test_a_phrase_is_found_whatever_it_is_made_of(prompt, name):
    own = IntentSettings(tier=1, words=("café au lait", "ct를", "привет", " "))
    assert RuleBasedClassifier({"own": own}).classify(prompt).name == name
