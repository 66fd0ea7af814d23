"""Each kind of error, over real sockets, with both clients."""

import gc
import json
import logging
import socket

import pytest

import registry
from registry import ExecutionContext
from registry.execution.attempt import CallAttempt
from registry.testing import faults
from tests.fleet import chain, dead, kinds

MOVES_ON = [
    (faults.drop(), "connection"),
    (faults.cut(), "connection"),
    (faults.cut(cleanly=True), "server"),
    (faults.error(500), "server"),
    (faults.error(503), "server"),
    (faults.error_event(), "server"),
    (faults.garbage(), "server"),
    (faults.raw(b'{"choices": []}'), "server"),
    (faults.raw(), "server"),
    (faults.error(429, "retry in 18.403s"), "rate_limit"),
    (faults.error(429, code="insufficient_quota"), "quota"),
    (faults.error(404, "no such model", code="model_not_found"), "model_not_found"),
    (faults.error(400, code="context_length_exceeded"), "context_length"),
    (faults.error(400, "malformed"), "bad_request"),
]


@pytest.mark.parametrize(("fault", "kind"), MOVES_ON)
def test_a_failure_moves_down_the_list(connect, serve, fault, kind):
    context = ExecutionContext(tier=1)
    reply = connect(chain(serve().always(fault), serve("backup"))).chat("hi", context)
    assert (reply.text, kinds(reply)) == ("backup", [("a", kind), ("b", None)])
    assert context.metadata == reply.metadata
    assert reply.metadata["modelSelectionSource"] == "tier:1:backup"
    assert reply.metadata["modelSelectionFailure"].startswith(f"a: {kind}")


@pytest.mark.parametrize("provider", ["vllm", "ollama"])
@pytest.mark.parametrize("fault", [faults.hang(), faults.stall(), faults.trickle(), faults.keep_alive()])
def test_a_slow_server_times_out_and_is_not_asked_again(connect, serve, provider, fault):
    slow = serve().always(fault)
    models = {"a": {"timeout-ms": 100}}
    settings = chain(slow, serve(), provider=provider, layer={"retries": 2}, models=models)
    settings["health-interval-ms"] = 0
    assert kinds(connect(settings).chat("hi")) == [("a", "timeout"), ("b", None)]
    assert slow.wait_until_idle()


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        (faults.error(401), registry.AuthenticationError),
        (faults.content_filter(), registry.ContentFilterError),
    ],
)
def test_a_bad_key_or_a_filter_moves_on_only_by_choice(connect, serve, fault, error):
    primary, backup = serve().always(fault), serve()
    with pytest.raises(error) as caught:
        connect(chain(primary, backup)).chat("hi")
    assert kinds(caught.value) == [("a", error.error_kind)] and not backup.requests
    assert (
        connect(chain(primary, backup, layer={"fail-over-on": error.error_kind})).chat("hi").model_id == "b"
    )


def test_retries_repeat_only_transient_errors(connect, serve, clock):
    primary = serve().script(faults.error(503), faults.error(429, retry_after=7), faults.error(400))
    reply = connect(chain(primary, serve(), layer={"retries": 5})).chat("hi")
    assert kinds(reply) == [("a", "server"), ("a", "rate_limit"), ("a", "bad_request"), ("b", None)]
    assert clock.sleeps[0] < 1 and clock.sleeps[1] == pytest.approx(7, abs=0.5)


def test_with_no_candidate_left_a_transient_error_gets_two_more_tries(connect, serve, clock):
    server = serve().script(faults.error(), faults.error())
    client = connect(chain(server, serve().always(faults.error(400))))
    reply = client.chat("hi")
    assert kinds(reply) == [("a", "server"), ("b", "bad_request"), ("a", "server"), ("a", None)]
    assert not reply.metadata["modelSelectionFallbackUsed"] and clock.sleeps[0] < clock.sleeps[1]
    server.always(faults.error())
    with pytest.raises(registry.ServerError) as caught:
        client.chat("hi")
    assert len(caught.value.attempts) == 4


def test_no_sleep_passes_the_deadline(connect, serve, clock):
    client = connect(chain(serve().always(faults.error(429, retry_after=20)), layer={"retries": 3}))
    with pytest.raises(registry.RateLimitError, match="A retry can work in 20 s") as caught:
        client.chat("hi", ExecutionContext(timeout_ms=5000))
    assert (caught.value.retry_after, clock.sleeps) == (20, [])


def test_the_last_error_lists_every_attempt_and_what_to_check(connect, serve):
    gone, empty = dead(serve()), serve().always(faults.raw(b'{"error": "model not found"}', status=404))
    context = ExecutionContext(request_id="r-1")
    with pytest.raises(registry.ConnectionFailedError) as caught:
        connect(chain(gone, empty, provider="ollama")).chat("hi", context)
    for expected in (
        gone.url,
        "connection refused",
        "ollama serve",
        "runtimes.on-a.base-url",
        "ollama pull b",
    ):
        assert expected in str(caught.value)
    assert caught.value.request_id == "r-1" and "selectedModelId" not in context.metadata


def test_the_callers_deadline_ends_the_call_and_is_no_fault_of_the_server(connect, serve):
    slow, backup = serve().always(faults.trickle()), serve()
    client = connect(chain(slow, backup, breaker={"failure-threshold": 1}))
    with pytest.raises(registry.RequestTimeoutError, match="timeout_ms"):
        client.chat("hi", ExecutionContext(timeout_ms=200))
    slow.always(faults.answer())
    assert client.chat("hi").model_id == "a" and not backup.requests


def test_a_host_that_swallows_packets_costs_one_connect_limit(connect, serve):
    with (
        socket.create_server(("127.0.0.1", 0), backlog=0) as full,
        socket.create_connection(full.getsockname()),
    ):
        swallowing = {"base-url": f"http://127.0.0.1:{full.getsockname()[1]}", "connect-timeout-ms": 150}
        client = connect(chain(serve(), serve(), runtimes={"on-a": swallowing}, layer={"timeout-ms": 3000}))
        first = client.chat("hi")
        if first.attempts[0].error_kind == "timeout":
            pytest.skip("this system accepts connections beyond a full backlog")
        assert "no connection within 0.15 s" in first.attempts[0].error
        assert kinds(client.chat("hi")) == [("b", None)]


def test_a_stale_kept_alive_connection_is_reopened_once(connect, serve):
    server = serve().script(faults.answer(), faults.drop())
    client = connect(chain(server, serve()))
    assert [kinds(client.chat("hi")) for _ in range(2)] == [[("a", None)]] * 2
    server.always(faults.drop())
    assert kinds(client.chat("hi")) == [("a", "connection"), ("b", None)]


def test_a_context_error_skips_models_known_to_be_no_larger(connect, serve):
    windows = {
        name: {"capabilities": {"context-window": size}}
        for name, size in zip("abc", (8000, 4000, 9000), strict=True)
    }
    settings = chain(
        serve().always(faults.error(400, code="context_length_exceeded")), serve(), serve(), models=windows
    )
    client = connect(settings)
    assert kinds(client.chat("hi")) == [("a", "context_length"), ("c", None)]
    assert kinds(client.chat("word " * 14_000)) == [("c", None)]


@pytest.mark.parametrize(
    ("tokens_read", "kind"), [(4096, "context_length"), (40, "context_length"), (6011, None)]
)
def test_a_prompt_that_ollamas_openai_endpoint_cut_is_no_success(connect, serve, tokens_read, kind):
    body = {
        "choices": [{"message": {"content": "x"}, "finish_reason": "stop"}],
        "usage": {"prompt_tokens": tokens_read, "completion_tokens": 1},
        "system_fingerprint": "fp_ollama",
    }
    client = connect(chain(serve().always(faults.raw(json.dumps(body).encode())), serve(), provider="openai"))
    assert client.chat("word " * 6000).attempts[0].error_kind == kind


def test_each_attempt_is_built_from_its_own_models_options(connect, serve):
    primary, backup = serve().always(faults.error()), serve()
    models = {"a": {"options": {"top-p": 0.5, "seed": 1}}, "b": {"capabilities": {"max-output-tokens": 50}}}
    messages = [{"role": "user", "content": "hi"}]
    client = connect(chain(primary, backup, models=models, layer={"options": {"seed": 2}}))
    reply = client.chat(messages, max_tokens=99)
    sent = [
        {key: each.requests[0].body.get(key) for key in ("top_p", "seed", "max_tokens")}
        for each in (primary, backup)
    ]
    assert sent == [{"top_p": 0.5, "seed": 2, "max_tokens": 99}, {"top_p": None, "seed": 2, "max_tokens": 50}]
    assert "max_tokens to 50" in reply.attempts[1].adjustments[0]
    assert messages == [{"role": "user", "content": "hi"}] and "temperature" not in backup.requests[0].body


def refusing(serve, is_refused):
    complaint = {
        "message": "Unsupported value: 'temperature'",
        "param": "temperature",
        "code": "unsupported_value",
    }
    refusal = faults.raw(json.dumps({"error": complaint}).encode(), status=400)
    return serve().always(lambda request: refusal if is_refused(request.body) else faults.answer())


def test_a_rejected_option_is_dropped_for_that_call_alone(connect, serve):
    server = refusing(serve, lambda body: body.get("temperature", 0) > 1)
    client = connect(chain(server))
    reply = client.chat("hi", temperature=1.9)
    assert kinds(reply) == [("a", "bad_request"), ("a", None)]
    assert "dropped temperature" in reply.attempts[1].adjustments
    client.chat("hi", temperature=0.2)
    assert server.requests[-1].body["temperature"] == 0.2


def test_calls_at_once_each_get_their_corrective_retry(connect, serve):
    server = refusing(serve, lambda body: server.wait_for_requests(8) and "temperature" in body)
    client = connect(chain(server)).container.client()
    results = list(client.batch(["hi"] * 8, concurrency=8, temperature=0.2))
    assert [kinds(each.reply) for each in results] == [[("a", "bad_request"), ("a", None)]] * 8


def test_an_option_that_is_rejected_again_is_not_tried_a_third_time(connect, serve):
    reply = connect(chain(refusing(serve, lambda _: True), serve())).chat("hi", temperature=1)
    assert kinds(reply) == [("a", "bad_request"), ("a", "bad_request"), ("b", None)]


@pytest.mark.parametrize(
    ("fault", "layer", "context", "said", "unsaid"),
    [
        (faults.hang(), {"timeout-ms": 50}, {}, "timeout-ms (now 50)", "context's"),
        (faults.hang(), {"first-token-timeout-ms": 50}, {}, "first-token-timeout-ms (now 50)", "context's"),
        (faults.hang(), {}, {"timeout_ms": 200}, "raise the context's timeout_ms", "timeout-ms"),
        (faults.content_filter(), {}, {}, "add a backup", "timeout"),
        (faults.content_filter(), {"fail-over-on": "content_filter"}, {}, "filtered", "fail-over-on"),
    ],
)
def test_a_hint_fits_the_settings_in_force(connect, serve, fault, layer, context, said, unsaid):
    client = connect(chain(serve().always(fault), layer=layer))
    with (
        pytest.raises(registry.ProviderError) as caught,
        client.stream("hi", ExecutionContext(**context)) as s,
    ):
        list(s)
    assert said in str(caught.value) and unsaid not in str(caught.value)


def test_observers_hear_everything_and_cannot_fail_the_call(connect, serve, caplog):
    heard = []
    settings = chain(
        serve().always(faults.error(500, "quoting the prompt")), serve(), breaker={"failure-threshold": 1}
    )
    client = connect(settings, observers=[lambda event: 1 / 0, heard.append])
    assert client.chat("hi", ExecutionContext(request_id="r")).model_id == "b"
    names = [type(event).__name__ for event in heard]
    assert names == ["BreakerChanged", "AttemptFinished", "ModelSwitched", "AttemptFinished", "CallFinished"]
    assert heard[2] == registry.ModelSwitched("r", "a", "b", "server")
    warnings = [each.getMessage() for each in caplog.records if each.levelno == logging.WARNING]
    assert warnings[1:] == ["b answered request 'r' in place of a (server)"]


def test_safe_mode_rewrites_prompts_for_one_runtime_while_switched_on(connect, serve, monkeypatch):
    filtered, backup = serve().always(faults.error()), serve()
    table = {"replacements": {"kill": "end", "kill rate": "response", "end": "x"}}
    settings = chain(filtered, backup, runtimes={"on-a": {"safe-mode": table}})
    prompt = "Kill  rate of skills that kill"
    connect(settings).chat(prompt)
    monkeypatch.setenv("MODELREG_SAFE_MODE", "true")
    client = connect(settings)
    assert "safeModeReplacements" not in client.chat(prompt).metadata
    sent = [request.body["messages"][0]["content"] for request in (*filtered.requests, backup.requests[1])]
    assert sent == [prompt, "response of skills that end", prompt]
    filtered.always(faults.answer())
    assert client.chat(prompt).metadata["safeModeReplacements"] == 2


def test_a_failed_attempt_is_freed_without_the_garbage_collector(connect, serve):
    client = connect(chain(serve().always(faults.error(500)), serve()))
    gc.freeze()
    gc.disable()
    try:
        assert client.chat("hi").model_id == "b"
        assert not [each for each in gc.get_objects() if issubclass(type(each), CallAttempt)]
    finally:
        gc.enable()
        gc.unfreeze()
