import json
import os
from pathlib import Path

import pytest

from registry.cli.prompt import MAX_PIPED_BYTES
from registry.testing import faults

UNRULY = "[bold]x[/bold] \x1b]0;title\x07 \x9b2J 안녕\r\n\tend"


def sent(server):
    return [(message["role"], message["content"]) for message in server.requests[-1].body["messages"]]


def test_the_answer_goes_to_stdout_and_who_answered_to_stderr(modelreg, site):
    site.small.stop()
    result = modelreg("chat", "--tier", 1, "Hi")
    assert (result.exit_code, result.stdout) == (0, "From spare.")
    assert "Fell back from small: connection" in result.stderr
    assert "Answered by spare on gpu2 (tier:1:backup)" in result.stderr
    assert "in place of" not in result.stderr


@pytest.mark.parametrize(
    ("args", "source"),
    [
        (["--tier", 3], "tier:3"),
        (["--model", "second"], "explicit_model"),
        (["--level", "deep"], "analysis_level:DEEP"),
        (["--task", "threat-filtering"], "security_task_type:THREAT_FILTERING"),
    ],
)
def test_options_select(modelreg, site, args, source):
    assert (
        json.loads(modelreg("chat", "--json", *args, "Hi").stdout)["metadata"]["modelSelectionSource"]
        == source
    )


def test_json_has_the_reply_with_exact_money(modelreg, site):
    reply = json.loads(modelreg("chat", "--json", "--tier", 2, "Hi").stdout)
    assert (reply["text"], reply["model_id"], reply["finish_reason"]) == ("From big.", "big", "stop")
    assert reply["cost"] == reply["attempts"][0]["cost"] == "0.000000001"
    assert reply["usage"]["input_tokens"] == 10
    assert reply["request_id"]


def test_a_failure_in_json_has_its_attempts(modelreg, site):
    site.small.always(faults.error(400, "no good"))
    result = modelreg("chat", "--json", "--no-fallback", "--model", "small", "Hi")
    failure = json.loads(result.stdout)
    assert (result.exit_code, failure["error"]["kind"]) == (1, "bad_request")
    assert [attempt["model_id"] for attempt in failure["attempts"]] == ["small"]
    assert failure["metadata"]["requestedModelId"] == "small"
    assert not site.spare.requests


def test_local_only_passes_over_the_cloud(modelreg, site):
    assert modelreg("chat", "--local-only", "--tier", 2, "Hi").stdout == "From small."
    assert not site.cloud.requests


@pytest.mark.parametrize(
    ("args", "prompt"),
    [([], "Piped.\n"), (["-"], "Piped.\n"), (["Sum", "up", "-"], "Sum up\n\nPiped.\n"), (["Alone"], "Alone")],
)
def test_the_prompt_comes_from_words_input_or_both(modelreg, site, args, prompt):
    modelreg("chat", "--system", "Be brief.", "--max-tokens", 7, *args, stdin=b"\xef\xbb\xbfPiped.\n")
    assert sent(site.small) == [("system", "Be brief."), ("user", prompt)]
    assert site.small.requests[0].body["options"]["num_predict"] == 7


@pytest.mark.parametrize(
    ("args", "stdin", "named"),
    [
        (["Sum up", "-"], b" \n", "is empty"),
        ([], b"caf\xe9", "not UTF-8"),
        (["caf\udce9"], b"", "not UTF-8"),
        ([], b"x" * (MAX_PIPED_BYTES + 1), "16 MiB"),
        (["--level", "depe", "Hi"], b"", "Did you mean 'DEEP'?"),
    ],
    ids=["empty", "bytes", "argument", "size", "level"],
)
def test_bad_input_exits_2_and_asks_nobody(modelreg, site, args, stdin, named):
    result = modelreg("chat", *args, stdin=stdin)
    assert (result.exit_code, site.small.requests) == (2, [])
    assert named in result.stderr


def test_an_idle_inherited_input_is_not_waited_for(spawn, site):
    process = spawn("chat", "Hi")
    assert process.wait(60) == 0
    assert b"Standard input was not read" in process.stderr.read()


def test_text_is_shown_as_it_comes(spawn, site):
    site.small.text = "First second"
    site.small.always(faults.stall(after=1))
    assert spawn("chat", "Hi").stdout.read(5) == b"First"


def test_a_cut_off_answer_is_said_to_be_so(modelreg, site):
    site.small.always(faults.answer("Half", finish_reason="length"))
    for args in ([], ["--json"]):
        assert "The answer is incomplete" in modelreg("chat", *args, "Hi").stderr


def test_an_interrupted_stream_exits_1(modelreg, site):
    site.small.always(faults.cut(after=1))
    result = modelreg("chat", "Hi")
    assert (result.exit_code, result.stdout.strip()) == (1, "From")
    assert "The answer is incomplete" in result.stderr


def test_a_pipe_gets_the_answer_exactly_whatever_its_encoding(modelreg, site):
    site.small.text = UNRULY
    assert modelreg("chat", "Hi", encoding="ascii").stdout_bytes == UNRULY.encode()


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
@pytest.mark.parametrize("args", [[], ["--json"]])
def test_a_terminal_gets_no_escape_sequence_or_markup_from_a_model(on_terminal, site, args, encoding):
    site.small.text = UNRULY
    shown = on_terminal("chat", *args, "Hi", encoding=encoding).decode(encoding)
    assert "[bold]x[/bold]" in shown
    assert not any(sequence in shown for sequence in ("\x1b]", "\x07", "\x9b"))


def test_with_nothing_configured_a_local_ollama_answers(modelreg, serve, monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", serve("Hello.", ["nomic-embed-text", "tiny:1b"]).url)
    result = modelreg("chat", "Hi")
    assert result.stdout == "Hello."
    assert "tiny:1b" in result.stderr


def test_with_nothing_at_all_the_error_says_what_to_do(modelreg):
    result = modelreg("chat", "Hi")
    assert result.exit_code == 2
    assert "modelreg init" in result.stderr


def test_a_real_backup_answers_for_a_dead_primary(modelreg, real_ollama):
    Path("application.yml").write_text(f"""
layer1: {{model: dead/qwen2.5:7b, backup: live/smollm2:135m, options: {{temperature: 0, max-tokens: 16}}}}
runtimes:
  dead: {{provider: ollama, base-url: "{os.environ["OLLAMA_HOST"]}"}}
  live: {{provider: ollama, base-url: "{real_ollama}"}}
""")
    result = modelreg("chat", "--tier", "1", "--json", "What is the capital of France?")
    reply = json.loads(result.stdout)
    assert result.exit_code == 0
    assert "Paris" in reply["text"]
    assert reply["metadata"]["modelSelectionSource"] == "tier:1:backup"
