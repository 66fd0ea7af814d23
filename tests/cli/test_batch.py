import csv
import json
import random
import signal
import stat
import sys
from pathlib import Path

import pytest

from registry.cli import records
from registry.cli.batch.rows import RowReader
from registry.testing import faults

OUT = Path("out.jsonl")
RUN = ("batch", "in.jsonl", "-o", "out.jsonl")
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and modes")


def prompt_of(request):
    return request.body["messages"][-1]["content"]


def echo(request):
    return faults.answer(prompt_of(request))


@pytest.fixture(autouse=True)
def _echoing(site):
    site.small.always(echo)


def write_rows(*rows):
    Path("in.jsonl").write_text("".join(f"{r if isinstance(r, str) else json.dumps(r)}\n" for r in rows))


def write_numbers(count):
    write_rows(*({"prompt": f"p{n}"} for n in range(count)))
    return [f"p{n}" for n in range(count)]


def results():
    return [json.loads(line) for line in OUT.read_bytes().splitlines()]


def texts():
    return [row["text"] for row in results()]


def test_each_row_gets_its_result_in_the_order_of_the_input(modelreg, site):
    site.small.script(lambda request: faults.answer(prompt_of(request), delay=0.1, finish_reason="length"))
    write_rows(
        {"id": "a", "prompt": "one", "colour": "red"},
        "",
        {"id": 7, "messages": [{"role": "user", "content": "two"}], "tier": 2, "system": "Row."},
        {"prompt": "three", "model": "second"},
    )
    result = modelreg(*RUN, "--level", "quick", "--system", "Job.")
    assert result.exit_code == 0
    names = ("line", "id", "text", "model_id", "finish_reason", "cost")
    assert [tuple(map(row.get, names)) for row in results()] == [
        (1, "a", "one", "small", "length", "0"),
        (3, 7, "From big.", "big", "stop", "0.000000001"),
        (4, None, "From spare.", "spare", "stop", "0"),
    ]
    assert site.cloud.requests[0].body["messages"][0]["content"] == "Job.\n\nRow."
    assert "3 of 3 rows answered, 0 fallbacks, $0.000000001" in result.stderr
    assert "cut off 1 answer" in result.stderr
    assert "Not sent to the model: colour" in result.stderr
    assert sorted(path.name for path in Path().iterdir()) == ["application.yml", "in.jsonl", "out.jsonl"]


def test_bad_rows_are_reported_by_line_and_the_rest_go_on(modelreg, monkeypatch):
    monkeypatch.setattr(records, "MAX_ROW_CHARACTERS", 20_000)
    bad = {
        '{"prompt": ': "not JSON",
        "[" * 19_000: "not JSON",
        '"bare"': "one object",
        '{"text": "x"}': "no `prompt`",
        '{"prompt": 5}': "must be a string",
        '{"prompt": "x", "Prompt": "y"}': "twice",
        '{"prompt": "x", "tier": 1.5}': "`tier`",
        '{"prompt": "x", "local_only": "maybe"}': "`local_only`",
        '{"prompt": "x", "local-onyl": true}': "Did you mean `local_only`",
        '{"messages": [{"role": "boss"}]}': "'role'",
        '{"prompt": "\0a\0"}': "not UTF-8",
        json.dumps({"prompt": "x" * 50_000}): "longer than",
    }
    write_rows(*bad, {"prompt": "fine"})
    for _ in range(2):
        result = modelreg(*RUN)
        assert (result.exit_code, texts()) == (1, [None] * len(bad) + ["fine"])
        for line, (named, row) in enumerate(zip(bad.values(), results(), strict=False), 1):
            assert named in row["error"]["message"]
            assert f"line {line}: {row['error']['message']}" in result.stderr


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array_is_refused_whole(modelreg, site, indent):
    Path("in.jsonl").write_text(json.dumps([{"prompt": "one"}, {"prompt": "two"}], indent=indent))
    result = modelreg(*RUN)
    assert (result.exit_code, site.small.requests) == (2, [])
    assert "one JSON array" in result.stderr


@pytest.mark.parametrize(
    "content",
    [
        'id,question\n1,"a, ""b""\nc"\n2,é\n',
        '\ufeffID; Question \r\n1;"a, ""b""\r\nc"\r\n;\r\n2;é;\r\n\r\n',
        'id, "question"\n1, "a, ""b""\nc"\n2, é\n',
        '\nquestion\tid\r"a, ""b""\rc"\t1\ré\t2',
    ],
)
def test_csv_reads_the_same_however_it_was_saved(modelreg, content):
    Path("in.CSV").write_bytes(content.encode())
    assert modelreg("batch", "in.CSV", "-o", OUT, "--column", "question").exit_code == 0
    assert [(row["id"], row["text"]) for row in results()] == [("1", 'a, "b"\nc'), ("2", "é")]


def test_a_broken_csv_row_is_never_sent_in_part(modelreg):
    Path("in.csv").write_bytes(b'prompt,id\n"two\nlines"\nhalf, and half,1\n"a"b\ncaf\xe9\nfine\n')
    assert modelreg("batch", "in.csv", "-o", OUT).exit_code == 1
    found = [(row["line"], row["text"]) for row in results()]
    assert found == [(2, "two\nlines"), (4, None), (5, "ab"), (6, None), (7, "fine")]


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (b"question\nWhy?\n", "--column"),
        (b'prompt\nfine\n"open\nlost\n', "line 3: a quote"),
        ("prompt\nWhy?".encode("utf-16"), "UTF-8"),
        (b"prompt\n", "no rows"),
        (b"Report\nid;Promt\n1;Why?\n", "Did you mean 'Promt'?"),
    ],
)
def test_a_csv_that_cannot_be_split_is_refused_before_any_call(modelreg, site, content, named):
    Path("in.csv").write_bytes(content)
    result = modelreg("batch", "in.csv", "-o", OUT)
    assert (result.exit_code, site.small.requests, OUT.exists()) == (2, [], False)
    assert named in result.stderr


def test_a_workbook_is_refused_with_the_way_to_save_it(modelreg):
    Path("in.XLSX").write_bytes(b"PK\x03\x04\xff\n")
    result = modelreg("batch", "in.XLSX", "-o", OUT)
    assert (result.exit_code, "CSV UTF-8" in result.stderr, OUT.exists()) == (2, True, False)


def test_any_text_survives_both_formats():
    chance = random.Random(1)
    prompts = ["x" + "".join(chance.choices('a é,;"\t\n\\{}\u2028\x85\x0c', k=12)) for _ in range(300)]
    with Path("in.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([["prompt"], *([prompt] for prompt in prompts)])
    rows = (json.dumps({"prompt": prompt}, ensure_ascii=False) for prompt in prompts)
    Path("in.jsonl").write_text("\n".join(rows), encoding="utf-8")
    for name in ("in.csv", "in.jsonl"):
        reader = RowReader("prompt")
        assert [reader.read(record).prompt for record in reader.records(Path(name))] == prompts


def test_a_row_can_tighten_local_only_but_not_loosen_it(modelreg, site):
    write_rows({"prompt": "a", "model": "big", "local_only": False}, {"prompt": "b", "tier": 2})
    assert modelreg(*RUN, "--local-only").exit_code == 0
    write_rows({"prompt": "c", "tier": 2, "Local-Only": "TRUE"})
    assert "1 fallback," in modelreg("batch", "in.jsonl", "-o", "other.jsonl").stderr
    assert (len(site.small.requests), site.cloud.requests) == (3, [])


@posix_only
@pytest.mark.parametrize(("name", "status"), [("SIGINT", 130), ("SIGKILL", -9)])
def test_a_stopped_run_resumes_with_no_row_lost_or_repeated(modelreg, spawn, site, name, status):
    prompts = write_numbers(60)
    # On a local server, a batch would wait for the hung call before it sent a second.
    site.configure("runtimes.gpu1.local: false")
    site.small.script(faults.hang(), *[echo] * 20, *[faults.hang()] * 7)
    process = spawn(*RUN)
    assert site.small.wait_for_requests(28, 60)
    second = modelreg(*RUN)
    assert second.exit_code == 2
    assert "Another run" in second.stderr
    process.send_signal(getattr(signal, name))
    assert b"Traceback" not in process.communicate()[1]
    assert (process.returncode, len(results())) == (status, 20)
    assert modelreg(*RUN).exit_code == 0
    assert (texts(), len(site.small.requests)) == (prompts, 28 + 40)
    assert stat.S_IMODE(OUT.stat().st_mode) == 0o600


@pytest.mark.parametrize("kept", [1, 20, 100, -1])
def test_a_torn_last_line_is_asked_again(modelreg, site, kept):
    prompts = write_numbers(3)
    modelreg(*RUN)
    *whole, last = OUT.read_bytes().splitlines(keepends=True)
    OUT.write_bytes(b"".join(whole) + last[:kept])
    assert modelreg(*RUN, "--concurrency", 2).exit_code == 0
    assert (texts(), len(site.small.requests)) == (prompts, 4)


def test_changed_input_or_options_are_refused(modelreg, site):
    write_numbers(3)
    modelreg(*RUN, "--local-only")
    before = OUT.read_bytes()
    assert modelreg(*RUN, "--local-only").exit_code == 0
    for args in ([], ["--local-only", "--system", "New."]):
        assert "other options" in modelreg(*RUN, *args).stderr
    write_numbers(4)
    assert "input has changed" in modelreg(*RUN, "--local-only").stderr
    assert (OUT.read_bytes(), len(site.small.requests)) == (before, 3)


@pytest.mark.parametrize("content", [b"notes", b"notes\n", b'{"job":"cook"}\n', b"\xff\xfe\n", b"\n"])
def test_an_unrelated_file_is_never_damaged(modelreg, site, content):
    write_numbers(1)
    OUT.write_bytes(content)
    assert (modelreg(*RUN).exit_code, OUT.read_bytes(), site.small.requests) == (2, content, [])


@pytest.mark.parametrize(
    "args", [["./in.jsonl"], ["out.csv"], ["."], ["-"], ["no/out.jsonl"], [OUT, "--model", "smal"]]
)
def test_a_mistake_in_the_command_costs_nothing(modelreg, site, args):
    write_numbers(1)
    assert (modelreg("batch", "in.jsonl", "-o", *args).exit_code, site.small.requests) == (2, [])
    assert sorted(path.name for path in Path().iterdir()) == ["application.yml", "in.jsonl"]


def test_an_outage_stops_the_job_and_running_again_finishes_it(modelreg, site):
    prompts = write_numbers(300)
    site.small.script(*[echo] * 5).always(faults.error(401))
    result = modelreg(*RUN)
    assert (result.exit_code, "Stopped" in result.stderr) == (1, True)
    assert len(results()) < 30
    site.small.always(echo)
    assert modelreg(*RUN).exit_code == 0
    assert texts() == prompts


def test_breakers_left_open_by_an_outage_fail_no_row_of_the_next_run(modelreg, site):
    prompts = write_numbers(200)
    site.configure("breaker: {failure-threshold: 1}")
    site.small.stop()
    assert "Stopped" in modelreg(*RUN, "--no-fallback").stderr
    site.small.start()
    site.small.always(lambda request: faults.answer(prompt_of(request), delay=0.03))
    assert modelreg(*RUN, "--no-fallback").exit_code == 0
    assert texts() == prompts


def test_a_spent_budget_stops_the_job_until_it_is_raised(modelreg, site):
    write_numbers(100)
    args = (*RUN, "--tier", 2, "--no-fallback")
    site.configure("monthly-usd: 0")
    assert "budget" in modelreg(*args).stderr
    assert len(results()) < 20
    site.configure("monthly-usd: 1")
    assert (modelreg(*args).exit_code, texts()) == (0, ["From big."] * 100)


def test_rows_that_always_fail_do_not_hold_up_the_rest(modelreg, site):
    prompts = write_numbers(40)
    site.small.always(
        lambda request: faults.error(401) if prompt_of(request) in prompts[:25] else echo(request)
    )
    for _ in range(3):
        modelreg(*RUN, "--concurrency", 1)
    assert list(filter(None, texts())) == prompts[25:]


def test_rows_that_a_model_rejects_do_not_stop_the_job(modelreg, site):
    write_numbers(31)
    site.cloud.script(*[faults.content_filter()] * 30)
    assert "1 of 31 rows answered, 30 failed" in modelreg(*RUN, "--tier", 2).stderr


def test_a_terminal_shows_progress(on_terminal):
    write_numbers(3)
    shown = on_terminal(*RUN, encoding="ascii")
    assert b"0:00:00 left" in shown
    assert b"-" * 60 in shown
