import random

import pytest

from tests.providers.support import (
    PROTOCOLS,
    Reading,
    chunk,
    cut,
    sse,
    streamed,
    target_for,
    text_event,
    whole,
)

R1 = target_for("vllm", "deepseek-ai/DeepSeek-R1-Distill-Qwen-7B")
BLOCKS = [
    ("<think>\nTwo and two.\n</think>\n\nFour.", "Two and two.", "Four."),
    ("\n <think>a < b</think>Yes ", "a < b", "Yes "),
    ("<think>\n\n</think>\n\nFour.", "", "Four."),
    ("<think>Hm.</think>Write\n</think>\nor <think>.", "Hm.", "Write\n</think>\nor <think>."),
    ("<think>It asks about `</think>` here.</think>It ends.", "It asks about `</think>` here.", "It ends."),
    ('<think>Say "hi"</think>"hi"', 'Say "hi"', '"hi"'),
]
LONE_TAGS = [
    ("Two and two.\n</think>\n\nFour.", "Two and two.", "Four."),
    ("two and two</think>four", "two and two", "four"),
    ("I will add. </think> Four.", "I will add.", "Four."),
    ("</think>Four.", "", "Four."),
    ("Not `</think>` yet.\n</think>", "Not `</think>` yet.", ""),
]
QUOTED = [
    "Models end with `</think>` and then answer.",
    'The tag "</think>" ends it.',
    "The tag '</think>' ends it.",
    "Models end with </think> and then answer.",
    "The last tag is </think>",
    "</think> is the closing tag.",
    '{"note": "a \\" b.</think>Text"}',
    "Like so:\n```\nhm\n</think>\n```",
    "Wrap it as <think>hm</think>Answer.",
    "<thinker> is no tag, nor is </thin",
    "  \n",
    "<thi",
]


def readings(raw, target=None):
    yield Reading("openai", whole("openai", raw), False, target)
    for pieces in (raw, *([raw[:at], raw[at:]] for at in range(len(raw)))):
        yield Reading("openai", streamed("openai", pieces), True, target)


@pytest.mark.parametrize("target", [None, R1])
@pytest.mark.parametrize(("raw", "reasoning", "text"), BLOCKS + [(raw, "", raw) for raw in QUOTED])
def test_a_block_is_reasoning_and_a_quoted_tag_is_text(raw, reasoning, text, target):
    for reading in readings(raw, target):
        reply = reading.finish()
        assert (reply.reasoning, reply.text) == (reading.reasoning, reading.text) == (reasoning, text)


def test_a_block_that_is_never_closed_is_the_answer_unless_it_was_cut_or_led_to_a_call():
    for reading in readings("<think> It is 30. </thi"):
        assert (reading.text, reading.finish().text) == ("It is 30. </thi",) * 2
        assert reading.finish().reasoning == ""
    for body in (
        whole("openai", "<think>Hm.", finish="length"),
        whole("openai", "<think>Hm.", [("a", "f", {})]),
    ):
        reply = Reading("openai", body, False).finish()
        assert (reply.reasoning, reply.text) == ("Hm.", "")


def test_only_nova_thinks_in_a_thinking_tag():
    body = streamed("bedrock", "<thinking>Hm.</thinking> Yes.")
    nova = Reading("bedrock", body, target=target_for("bedrock", "us.amazon.nova-pro-v1:0"))
    assert (nova.reasoning, nova.text) == ("Hm.", "Yes.")
    assert Reading("bedrock", body).text.startswith("<thinking>")


@pytest.mark.parametrize(("raw", "reasoning", "text"), LONE_TAGS)
def test_a_lone_end_tag_splits_reasoning_from_text(raw, reasoning, text):
    for reading in readings(raw):
        assert (reading.finish().reasoning, reading.finish().text) == (reasoning, text)
    for reading in (next(readings(raw)), *readings(raw, R1)):
        assert (reading.reasoning, reading.text) == (reasoning, text)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_tags_are_read_in_every_protocol(protocol):
    reply = Reading(protocol, streamed(protocol, "<think>Hm.</think>Yes.")).finish()
    assert (reply.reasoning, reply.text) == ("Hm.", "Yes.")


@pytest.mark.parametrize(
    ("provider", "model", "stated", "held"),
    [
        ("vllm", "Qwen/QwQ-32B", None, True),
        ("together", "Qwen/Qwen3-235B-Thinking-2507", None, True),
        ("vllm", "house-model", True, True),
        ("vllm", "house-model", None, False),
        ("vllm", "Qwen/QwQ-32B", False, False),
        ("openai", "gpt-5", True, False),
    ],
)
def test_text_is_held_only_for_a_model_that_starts_in_its_thinking(provider, model, stated, held):
    target = target_for(provider, model, reasoning=stated)
    reading = Reading(provider, streamed("openai", ["No tag ", "here."]), target=target)
    assert (reading.before_the_end == []) == held
    assert reading.text == "No tag here."


def test_text_flows_at_once_when_the_server_sends_reasoning_apart():
    body = sse(chunk(reasoning_content="Hm."), chunk(content="Write\n</think>\nthen."), chunk("stop"))
    reading = Reading("vllm", body, target=R1)
    assert [delta.text for delta in reading.before_the_end] == ["Hm.", "Write\n</think>\nthen."]


def test_a_draft_cut_in_its_thinking_is_never_the_answer():
    draft = 'Perhaps {"dose": 12}'
    reply = Reading("vllm", streamed("openai", [draft], "length"), target=R1).finish()
    assert (reply.reasoning, reply.text) == (draft, "")
    broken = Reading("vllm", text_event("openai", draft), target=R1)
    assert (broken.deltas, broken.reader.partial().reasoning) == ([], draft)


def test_the_result_never_depends_on_the_chunks():
    rng = random.Random(7)
    words = ["<think>", "</think>", "</", "<", "`", "```", '"', "\\", "'", " ", "\n", "\n\n", "a", "B", "."]
    for _ in range(3000):
        raw = "".join(rng.choices(words, k=rng.randrange(1, 14)))
        target = rng.choice([None, R1])
        expected = Reading("openai", whole("openai", raw), False, target).finish()
        reading = Reading("openai", streamed("openai", cut(raw, size=rng.randrange(1, 12))), True, target)
        assert reading.finish() == expected, raw
        # A block that is never closed was shown as reasoning before it turned out to be the answer.
        assert target is None or reading.text == expected.text, raw
        assert target is None or reading.reasoning in (expected.reasoning, expected.text), raw


def test_a_hundred_thousand_quoted_tags_stay_text():
    raw = "see `</think>` " * 100_000
    assert Reading("openai", streamed("openai", cut(raw, size=4000))).finish().text == raw
