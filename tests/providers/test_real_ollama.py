"""Against a real Ollama that has the chat model smollm2:135m and the embedding model all-minilm."""

import math
from typing import Literal

import pytest
from pydantic import BaseModel

from registry.core.errors import ContextLengthError, ModelNotFoundError
from tests.providers.support import settings_for

MODEL = "smollm2:135m"
QUESTION = "What is the capital of France?"


class Answer(BaseModel):
    city: Literal["Paris", "Rome"]


def over_its_protocol(provider, url, *model):
    """A runtime that names its `api` is never moved to Ollama's own, so each codec is tried live."""
    return settings_for(provider, url, *model, api=None if provider == "ollama" else "chat-completions")


@pytest.mark.parametrize("provider", ["ollama", "openai", "anthropic"])
def test_a_stream_equals_the_whole_reply(provider, connect, real_ollama):
    client = connect(over_its_protocol(provider, real_ollama, MODEL))
    reply = client.chat(QUESTION, temperature=0, max_tokens=7)
    with client.stream(QUESTION, temperature=0, max_tokens=7) as stream:
        pieces = list(stream)
    assert "Paris" in reply.text
    assert "".join(pieces) == reply.text
    assert (stream.reply.finish_reason, stream.reply.usage) == (reply.finish_reason, reply.usage)
    assert (reply.finish_reason, reply.usage.output_tokens, reply.usage.estimated) == ("length", 7, False)


@pytest.mark.parametrize("provider", ["ollama", "openai"])
def test_a_schema_is_enforced_by_the_server(provider, connect, real_ollama):
    client = connect(over_its_protocol(provider, real_ollama, MODEL))
    reply = client.chat(QUESTION, output=Answer, temperature=0, max_tokens=60)
    assert reply.output == Answer.model_validate_json(reply.text)
    assert len(reply.attempts) == 1


@pytest.mark.parametrize("provider", ["ollama", "openai"])
def test_embeddings_keep_their_order(provider, connect, real_ollama):
    client = connect(over_its_protocol(provider, real_ollama, "all-minilm", "embedding"))
    cat, tax, kitten = client.embed(["A cat sleeps.", "Income tax is due.", "A kitten naps."]).vectors
    assert len(cat) == 384
    assert math.dist(cat, kitten) < math.dist(cat, tax)


def test_a_text_that_is_too_long_is_refused_and_not_cut(connect, real_ollama):
    with pytest.raises(ContextLengthError):
        connect(settings_for("ollama", real_ollama, MODEL)).chat("word " * 9000, max_tokens=1)
    texts = ["One.", "Two.", "Three.", "word " * 2000, "Five."]
    with pytest.raises(ContextLengthError, match="index 3"):
        connect(settings_for("ollama", real_ollama, "all-minilm", "embedding")).embed(texts)


def test_a_long_answer_never_pushes_the_prompt_out_of_the_window(connect, real_ollama):
    settings = settings_for("ollama", real_ollama, MODEL)
    settings["models"]["m"]["capabilities"] = {"context-window": 256}
    reply = connect(settings).chat(
        "Go on counting: " + "1 2 3 4 5 6 7 8 9 " * 12, temperature=0, max_tokens=99
    )
    assert reply.finish_reason == "length"
    assert reply.usage.input_tokens + reply.usage.output_tokens <= 257


def test_log_probabilities_spell_the_answer(connect, real_ollama):
    reply = connect(settings_for("ollama", real_ollama, MODEL)).chat(
        QUESTION, temperature=0, max_tokens=4, top_logprobs=2
    )
    assert "".join(each.token for each in reply.logprobs) == reply.text
    assert {len(each.top) for each in reply.logprobs} == {2}


def test_the_responses_api_works_whole_and_streamed(connect, real_ollama):
    client = connect(settings_for("openai", real_ollama, MODEL, api="responses"))
    reply = client.chat(QUESTION, output=Answer, temperature=0, max_tokens=30)
    with client.stream(QUESTION, temperature=0, max_tokens=16) as stream:
        assert "Paris" in "".join(stream)
    assert isinstance(reply.output, Answer)
    assert not (reply.usage.estimated or stream.reply.usage.estimated)


def test_an_option_that_the_model_lacks_is_dropped(connect, real_ollama):
    reply = connect(settings_for("ollama", real_ollama, MODEL)).chat(
        "Hi", reasoning_effort="low", max_tokens=1
    )
    assert "dropped reasoning_effort" in reply.attempts[-1].adjustments


def test_models_are_listed_loaded_and_missed(connect, real_ollama):
    directory = connect(settings_for("ollama", real_ollama, MODEL)).container.directory()
    chat = {model.name: model.chat for model in directory.list_models("r")}
    assert (chat[MODEL], chat["all-minilm:latest"]) == (True, False)
    assert [check.problem for check in directory.warm_up()] == [None]
    with pytest.raises(ModelNotFoundError):
        connect(settings_for("ollama", real_ollama, "absent:1b")).chat("Hi")
