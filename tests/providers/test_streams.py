import random

import pytest

from registry.core.errors import (
    ContentFilterError,
    InvalidOutputError,
    ProviderError,
    RateLimitError,
    ServerError,
)
from registry.core.ledger import Usage
from registry.core.reply import Completion
from registry.providers.codec import MAX_BODY_BYTES
from registry.providers.common.wire import MAX_EVENT_BYTES
from tests.providers.support import (
    PROTOCOLS,
    Reading,
    chunk,
    cut,
    dump,
    frame,
    last_events,
    sse,
    streamed,
    text_event,
    whole,
)

every_protocol = pytest.mark.parametrize("protocol", PROTOCOLS)
PIECES = ["Grüße\u2028", "日本語\x85 ", "🙂\r\n", "data: [DONE]\n\n", " a < b"]
TEXT = "".join(PIECES)


@every_protocol
def test_a_stream_equals_the_whole_reply_however_it_is_cut(protocol):
    expected = Completion(TEXT, usage=Usage(7, 5))
    body = streamed(protocol, PIECES)
    for packets in (body, cut(body), *(cut(body, random.Random(seed)) for seed in range(20))):
        reading = Reading(protocol, packets)
        assert (reading.finish(), reading.text) == (expected, TEXT)
    assert Reading(protocol, cut(whole(protocol, TEXT)), stream=False).finish() == expected


@pytest.mark.parametrize("protocol", ["openai", "ollama", "anthropic", "gemini"])
@pytest.mark.parametrize("line_end", [b"\r\n", b"\r"])
def test_line_ends_a_bom_and_a_missing_last_line_end_change_nothing(protocol, line_end):
    body = b"\xef\xbb\xbf\n" + streamed(protocol, PIECES).rstrip().replace(b"\n", line_end)
    for packets in (body, cut(body)):
        assert Reading(protocol, packets).finish() == Completion(TEXT, usage=Usage(7, 5))


def test_an_event_may_span_data_lines_among_other_fields():
    body = (
        b'id: 1\nretry: 5\nevent: message\ndata:{"choices":\n: note\ndata: [{"delta":{"content":"Hi"}}]}\n\n'
    )
    assert Reading("openai", cut(body + sse(b"[DONE]"))).finish().text == "Hi"


@every_protocol
def test_a_server_that_ignores_the_stream_flag_is_read(protocol):
    for body in (whole(protocol, TEXT), b"{\n " + whole(protocol, TEXT)[1:]):
        reading = Reading(protocol, cut(body))
        assert reading.finish().text == reading.text == TEXT


@pytest.mark.parametrize("protocol", ["openai", "anthropic", "gemini", "bedrock"])
def test_a_stream_that_nobody_asked_for_is_read(protocol):
    assert Reading(protocol, cut(streamed(protocol, PIECES)), stream=False).finish().text == TEXT


@every_protocol
def test_a_stream_cut_anywhere_is_whole_or_an_error(protocol):
    body = streamed(protocol, ["One ", "two"])
    content_ends = len(body) - len(last_events(protocol))
    for length in range(len(body)):
        reading = Reading(protocol, body[:length])
        if length > content_ends and reading.reader.finished:
            assert reading.finish().text == "One two"
        else:
            with pytest.raises(ServerError):
                reading.finish()
            assert reading.reader.partial().text == reading.text


@pytest.mark.parametrize("ending", [chunk("stop"), b"[DONE]"])
def test_a_finish_reason_or_a_terminator_is_enough(ending):
    assert Reading("openai", sse(chunk(content="Hi"), ending)).finish() == Completion("Hi")


@every_protocol
def test_an_unreadable_event_is_a_cut_and_is_not_skipped(protocol):
    damaged = text_event(protocol, "lost").replace(b'lost"', b"lost ")
    reading = Reading(protocol, text_event(protocol, "Kept") + damaged + streamed(protocol, ["after"]))
    assert (reading.text, reading.reader.done) == ("Kept", True)
    with pytest.raises(ServerError):
        reading.finish()


@every_protocol
def test_damaged_bytes_give_an_answer_or_a_provider_error(protocol):
    rng = random.Random(1)
    failures = 0
    for _ in range(400):
        body = bytearray(
            rng.choice([streamed(protocol, PIECES), whole(protocol, TEXT, [("a", "f", {"x": 1})])])
        )
        at = rng.randrange(len(body))
        body[at : at + rng.randrange(3)] = rng.choice([b"null", b"[", b"\n", b"\xff", b"-", b'"', b"\0", b""])
        reading = Reading(protocol, cut(bytes(body), rng))
        reading.reader.partial()
        try:
            reading.finish()
        except ProviderError:
            failures += 1
    assert failures > 100


def test_comments_pings_and_a_role_are_not_progress():
    body = b": keep-alive\n\nevent: ping\ndata: ping\n\ndata:\n\n" + sse(chunk(role="assistant", content=""))
    reader = Reading("openai", body).reader
    assert (reader.progress, reader.done) == (0, False)
    assert Reading("openai", sse(chunk(tool_calls=[{"function": {"name": "f"}}]))).reader.progress > 0


@pytest.mark.parametrize(
    ("protocol", "event", "kind"),
    [
        ("openai", sse({"error": {"message": "slow down", "code": 429}}), RateLimitError),
        ("openai", sse({"object": "error", "message": "engine died", "code": 500}), ServerError),
        ("openai", b'event: error\ndata: {"type": "rate_limit_error"}\n\n', RateLimitError),
        ("openai", b'error: {"message": "no slot"}\n\n', ServerError),
        ("ollama", b'{"error": "runner stopped"}\n', ServerError),
        ("anthropic", sse({"type": "error", "error": {"type": "rate_limit_error"}}), RateLimitError),
        ("gemini", b'{\n  "error": {\n    "code": 429,\n    "message": "later"\n  }\n}\n', RateLimitError),
        ("bedrock", frame("throttlingException", {"message": "later"}, "exception"), RateLimitError),
        ("bedrock", frame("modelStreamErrorException", {"message": "oops"}, "exception"), ServerError),
    ],
)
def test_an_error_in_mid_stream_follows_the_text_before_it(protocol, event, kind):
    reading = Reading(protocol, text_event(protocol, "So far") + event)
    assert reading.text == "So far"
    with pytest.raises(kind):
        reading.finish()


@every_protocol
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "body", [b"", b"<html>Log in</html>", b"{}", b'{"choices": []}', b"null", b"[]", b"data: [DONE]\n\n"]
)
def test_a_success_with_no_answer_is_a_server_error(protocol, stream, body):
    with pytest.raises(ServerError):
        Reading(protocol, body, stream).finish()


@every_protocol
def test_an_error_as_plain_json_is_sorted_although_a_stream_was_asked_for(protocol):
    with pytest.raises(RateLimitError):
        Reading(protocol, cut(dump({"error": {"message": "later", "code": 429}}))).finish()


@pytest.mark.parametrize(
    ("protocol", "reason", "kind"),
    [
        *[(protocol, "never_heard_of", ServerError) for protocol in PROTOCOLS],
        *[("openai", reason, ServerError) for reason in ("error", "abort", "insufficient_system_resource")],
        ("openai", "content_filter", ContentFilterError),
        ("anthropic", "refusal", ContentFilterError),
        ("anthropic", "pause_turn", InvalidOutputError),
        ("gemini", "ESCALATION", ContentFilterError),
        ("gemini", "RECITATION", ContentFilterError),
        ("gemini", "MALFORMED_FUNCTION_CALL", InvalidOutputError),
        ("bedrock", "content_filtered", ContentFilterError),
        ("bedrock", "malformed_tool_use", InvalidOutputError),
    ],
)
def test_an_abnormal_finish_raises_and_keeps_its_usage(protocol, reason, kind):
    unstreamed = Reading(protocol, whole(protocol, "Half", finish=reason), stream=False)
    assert unstreamed.deltas == []
    for reading in (unstreamed, Reading(protocol, streamed(protocol, ["Half"], reason))):
        with pytest.raises(kind, match=reason):
            reading.finish()
        assert reading.reader.partial().usage == Usage(7, 5)


def test_a_refusal_gives_its_reason_and_no_text():
    reading = Reading("openai", sse(chunk(refusal="I can't "), chunk(refusal="help."), chunk("stop")))
    assert reading.deltas == []
    with pytest.raises(ContentFilterError, match="I can't help"):
        reading.finish()


def test_usage_from_before_a_cut_is_raised_to_cover_the_text_after_it():
    start = {"type": "message_start", "message": {"usage": {"input_tokens": 90, "output_tokens": 1}}}
    usage = Reading("anthropic", sse(start) + text_event("anthropic", "word " * 200)).reader.partial().usage
    assert (usage.input_tokens, usage.estimated) == (90, True)
    assert usage.output_tokens >= 200


@pytest.mark.parametrize(
    ("reported", "usage"),
    [
        ({"prompt_tokens": 0, "completion_tokens": 0}, Usage(0, 0)),
        ({"prompt_tokens": 9.0, "completion_tokens": 2, "total_tokens": 20}, Usage(9, 11)),
        ({"prompt_tokens": 9, "completion_tokens": 2, "prompt_cache_hit_tokens": 50}, Usage(9, 2, 9)),
        ({"prompt_tokens": -9, "completion_tokens": 2}, None),
        ({"prompt_tokens": 9}, None),
    ],
)
def test_usage_is_kept_only_where_it_is_possible(reported, usage):
    assert Reading("openai", sse(chunk("stop", content="Hi") | {"usage": reported})).finish().usage == usage


@every_protocol
def test_surrogates_are_joined_across_events_or_replaced(protocol):
    pieces = ["a\ud83d", "\ude42b\udc00", "c\ud800"]
    reading = Reading(protocol, streamed(protocol, pieces))
    assert reading.finish().text == reading.text == "a🙂b\ufffdc\ufffd"
    assert Reading(protocol, whole(protocol, "".join(pieces)), stream=False).finish().text == reading.text


@every_protocol
def test_one_event_of_ten_megabytes_comes_through_in_small_packets(protocol):
    text = "ten bytes " * 2**20
    assert Reading(protocol, cut(streamed(protocol, [text]), size=256)).finish().text == text


@pytest.mark.parametrize("protocol", ["openai", "ollama", "bedrock"])
def test_an_event_over_the_limit_is_refused_before_its_end(protocol):
    start = text_event(protocol, "x" * (MAX_EVENT_BYTES + 99))[:-20]
    reading = Reading(protocol, cut(start, size=2**20))
    with pytest.raises(ServerError, match="32 MiB"):
        reading.finish()


def test_an_endless_stream_is_refused():
    reading = Reading("openai", [text_event("openai", "x" * 2**20)] * 70)
    assert len(reading.text) <= MAX_BODY_BYTES + 2**20
    with pytest.raises(ServerError, match="64 MiB"):
        reading.finish()


@every_protocol
def test_deep_json_is_a_server_error(protocol):
    with pytest.raises(ServerError):
        Reading(protocol, b'{"error":' + b"[" * 200_000, stream=False).finish()
