import gc
import json
import sys
from dataclasses import replace

import pytest

from registry import (
    Allowance,
    AnalysisLevel,
    ExecutionContext,
    InvalidRequestError,
    ModelSelectionError,
    ModelStatus,
    SecurityTaskType,
    create_container,
)

SETTINGS = {
    "state": "memory",
    "layer1": {"model": "fast:1", "backup": "fast:2"},
    "layer2": {"model": "strong:1", "backups": ["strong:2", "fast:1"]},
    "default-model": "usual:1",
    "models": {"coder:1": {"aliases": ["code"]}},
    "task-types": {"discharge-letter": 2},
}


@pytest.fixture
def strategy():
    return create_container(settings=SETTINGS).selection_strategy()


def outcome(strategy, context):
    model = strategy.select_model(context)
    assert model.model_id == context.metadata["selectedModelId"]
    return model.model_id, context.metadata["modelSelectionSource"]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, ("usual:1", "primary_chat_model")),
        ({"tier": 1}, ("fast:1", "tier:1")),
        ({"tier": 3}, ("strong:1", "tier:3")),
        ({"tier": 2, "preferred_model": "code"}, ("coder:1", "explicit_model")),
        ({"tier": 2, "preferred_model": " "}, ("strong:1", "tier:2")),
        ({"preferred_model": "unlisted:9"}, ("unlisted:9", "explicit_model")),
        (
            {"tier": 2, "security_task_type": SecurityTaskType.QUICK_DETECTION},
            ("fast:1", "security_task_type:QUICK_DETECTION"),
        ),
        (
            {"analysis_level": AnalysisLevel.DEEP, "security_task_type": "threat_filtering"},
            ("strong:1", "analysis_level:DEEP"),
        ),
        ({"security_task_type": "Discharge-Letter"}, ("strong:1", "security_task_type:DISCHARGE_LETTER")),
        ({"metadata": {"modelId": "fast:2", "preferredModel": "code"}}, ("coder:1", "explicit_model")),
    ],
)
def test_the_order_of_precedence(strategy, fields, expected):
    assert outcome(strategy, ExecutionContext(**fields)) == expected


def test_a_fallback_writes_every_key(strategy):
    strategy.registry.update_model_status("strong:1", ModelStatus.UNAVAILABLE)
    context = ExecutionContext(analysis_level=AnalysisLevel.NORMAL, metadata={"modelId": "mystery"})
    strategy.select_model(context)
    written = json.loads(json.dumps(context.metadata))
    failure = written.pop("modelSelectionFailure")
    assert "mystery: unknown model" in failure and "strong:1: marked UNAVAILABLE" in failure
    assert written == {
        "modelId": "mystery",
        "requestedModelId": "mystery",
        "requestedModelSourceKey": "executionContext.metadata.modelId",
        "selectedModelId": "strong:2",
        "runtimeModelId": "strong:2",
        "selectedModelProvider": "ollama",
        "modelSelectionSource": "analysis_level:NORMAL:backup",
        "modelSelectionFallbackUsed": True,
        "modelSelectionCandidates": ["mystery", "strong:1", "strong:2"],
    }


def test_a_reused_or_copied_context_never_sticks(strategy):
    context = ExecutionContext(tier=1, preferred_model="mystery")
    strategy.select_model(context)
    context.preferred_model, context.tier = None, 2
    copy = replace(context, metadata=dict(context.metadata))
    for each in (context, copy):
        assert outcome(strategy, each) == ("strong:1", "tier:2")
        assert (
            not {"requestedModelId", "requestedModelSourceKey", "modelSelectionFailure"}
            & each.metadata.keys()
        )


def test_the_callers_own_value_under_a_two_way_key_stays_a_request(strategy):
    context = ExecutionContext(tier=1, metadata={"runtimeModelId": "code"})
    strategy.registry.update_model_status("code", ModelStatus.UNAVAILABLE)
    assert outcome(strategy, context) == ("fast:1", "tier:1")
    strategy.registry.update_model_status("code", ModelStatus.AVAILABLE)
    assert outcome(strategy, context) == ("coder:1", "explicit_model")
    context.metadata["runtimeModelId"] = "fast:2"
    assert outcome(strategy, context) == ("fast:2", "explicit_model")


def test_fallback_can_be_forbidden(strategy):
    with pytest.raises(ModelSelectionError) as caught:
        strategy.select_model(ExecutionContext(tier=1, preferred_model="gpt-4o", allow_fallback=False))
    assert caught.value.reasons == {"gpt-4o": "no credentials: set OPENAI_API_KEY or runtimes.openai.api-key"}


def test_a_key_or_a_described_model_alone_makes_no_cloud_candidate(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "key")
    settings = {"layer1": {"model": "a:1", "backup": "b:1"}, "models": {"gpt-4o": {"aliases": ["big"]}}}
    explained = create_container(settings=settings).explainer().explain(ExecutionContext(tier=2))
    assert [(each.model_id, each.source) for each in explained.candidates] == [
        ("a:1", "primary_chat_model"),
        ("b:1", "primary_chat_model"),
    ]


def test_an_allowance_binds_the_explicit_model_and_the_default(strategy):
    context = ExecutionContext(preferred_model="strong:2", allowance=Allowance("intern", frozenset({1})))
    with pytest.raises(ModelSelectionError) as caught:
        strategy.select_model(context)
    assert (list(caught.value.reasons), caught.value.causes) == (["strong:2", "usual:1"], {"not_allowed"})


def test_the_strategy_describes_its_models(strategy):
    assert {"coder:1", "fast:2", "usual:1"} < strategy.get_supported_models()
    assert strategy.is_model_available("code") and not strategy.is_model_available("mystery")
    assert strategy.get_model_capabilities("code").streaming is None


@pytest.mark.parametrize(
    "fields",
    [
        {"tier": 0},
        {"tier": "1"},
        {"analysis_level": "DEP"},
        {"preferred_model": "a\nb"},
        {"metadata": {"modelId": 3}},
    ],
)
def test_a_bad_context_is_refused(strategy, fields):
    with pytest.raises(InvalidRequestError):
        strategy.select_model(ExecutionContext(**fields))


def test_names_from_requests_do_not_grow_memory(strategy):
    def held_after(names):
        for number in names:
            strategy.select_model(ExecutionContext(preferred_model=f"m{number}:1"))
        gc.collect()
        return sys.getallocatedblocks()

    before, full, later = held_after([-1]), held_after(range(5000)), held_after(range(5000, 7000))
    assert later - full < (full - before) * 0.06
    assert len(strategy.get_supported_models()) == 6
