import json
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from pathlib import Path

import pytest
from click.testing import CliRunner
from msgspec import structs

from registry.cli import main
from registry.pipeline import Receipt, ReceiptError, ReceiptMismatchError
from registry.pipeline.receipt import Step, trace_hash
from tests.pipeline.sample import chain, credit

FROZEN = Path(__file__).parent / "fixtures" / "receipt-v1.json"
KEY = "the key of the frozen receipt"


def modelreg(action, content, *options):
    Path("receipt.json").write_bytes(content if isinstance(content, bytes) else content.encode())
    return CliRunner().invoke(main, ["receipt", action, "receipt.json", *options], catch_exceptions=False)


@pytest.fixture
def receipt():
    return Receipt.read(FROZEN)


def test_a_receipt_of_version_1_verifies_and_is_written_back_the_same(receipt):
    receipt.verify(KEY)
    assert receipt.to_json() == FROZEN.read_text().strip()


def test_the_trace_hash_is_the_documented_tree(build):
    results = {"collect": '{"a":"é","b":1.5}', "verify": "null", "decide": "[true]"}
    pipeline = chain(lambda run: {"b": 1.5, "a": "é"}, lambda run: None, lambda run: (True,))
    hashes = {
        step: sha256(f"modelreg/1/output\n{text}".encode()).hexdigest() for step, text in results.items()
    }
    a, b, c = (sha256(f'\0["{step}","{digest}"]'.encode()).digest() for step, digest in hashes.items())

    root = sha256(b"\1" + sha256(b"\1" + a + b).digest() + c).hexdigest()
    assert pipeline.run(build(), run_id="run-1").receipt.trace_hash == root


def test_different_traces_have_different_hashes():
    rng = random.Random(6)
    traces = {tuple(rng.choices(["a1", "a2", "b1"], k=rng.randrange(9))) for _ in range(600)}
    hashes = {trace_hash([Step(name, None, output, 0, "", "") for name, output in trace]) for trace in traces}
    assert len(hashes) == len(traces)


def test_a_receipt_holds_no_prompt_answer_or_input(run):
    outcome = run(credit())
    assert "confidential" in outcome.result["answer"]
    assert not [word for word in ("confidential", "applicant", "Zo") if word in outcome.receipt.to_json()]


def test_no_changed_byte_verifies_as_another_receipt(receipt):
    rng, text = random.Random(6), json.dumps(json.loads(receipt.to_json())).encode()
    for position in range(len(text)):
        changed = text[:position] + bytes([rng.choice(b'01a"\\,:{}[] \xff')]) + text[position + 1 :]
        try:
            read = Receipt.from_json(changed)
            read.verify(KEY)
        except ReceiptError:
            continue
        assert read == receipt


def test_recomputed_hashes_pass_without_a_key_and_fail_with_it(receipt):
    forged = structs.replace(receipt, final_model="primary").sealed()
    forged.verify()
    with pytest.raises(ReceiptMismatchError, match="signature does not match"):
        forged.verify(KEY)
    with pytest.raises(ReceiptMismatchError, match="not signed"):
        structs.replace(forged, signature=None).verify(KEY)


def test_runs_sign_with_the_configured_key(start):
    Path(".env").write_text(f"MODELREG_RECEIPT_KEY='{KEY}'")
    text = start()(credit()).receipt.to_json()
    assert KEY not in text
    assert "and the signature match" in modelreg("verify", text).stdout


@pytest.mark.parametrize("key", ["", "short"])
def test_an_unfit_key_is_refused_before_anything_is_paid_or_passed(build, primary, monkeypatch, key):
    monkeypatch.setenv("MODELREG_RECEIPT_KEY", key)
    with pytest.raises(ReceiptError, match="MODELREG_RECEIPT_KEY must have at least 16"):
        credit().run(build(), run_id="run-1")
    assert primary.requests == []
    assert modelreg("verify", FROZEN.read_bytes()).exit_code == 2


def test_verify_and_sign_read_files_as_windows_saves_them(receipt):
    Path("key").write_bytes(f"\ufeff{KEY}\r\n".encode())
    unsigned = "\ufeff" + structs.replace(receipt, signature=None).to_json().replace("\n", "\r\n")

    assert "It is unsigned" in modelreg("verify", unsigned).stdout
    assert modelreg("verify", unsigned, "--key-file", "key").exit_code == 1
    assert modelreg("sign", unsigned).exit_code == 2
    signed = modelreg("sign", unsigned, "--key-file", "key").stdout
    assert Receipt.from_json(signed) == receipt
    assert "was not checked" in modelreg("verify", signed).stdout
    report = json.loads(modelreg("verify", signed, "--key-file", "key", "--json").stdout)
    assert report == {"valid": True, "signature_checked": True, "trace_hash": receipt.trace_hash}


@pytest.mark.parametrize(
    ("old", "new", "status", "words"),
    [
        ('"name": "verify"', '"name": "skip"', 1, "trace_hash does not match"),
        ('"final_model": "backup"', '"final_model": "primary"', 1, "receipt_hash does not match"),
        ('"status"', '"status": "stopped", "status"', 2, "'status' is repeated"),
        ('"status"', '"approved_by": "board", "status"', 2, "unknown field"),
        ('"version": 1', '"version": 2', 2, "version 1, not 2"),
        ('"version": 1', '"version": true', 2, "not a receipt"),
        ('"run-1"', '"\\ud800"', 2, "not a receipt"),
        pytest.param("{", "[" * 100_000, 2, "not a receipt", id="nested"),
    ],
)
def test_verify_tells_a_mismatch_from_an_unreadable_file(old, new, status, words):
    result = modelreg("verify", FROZEN.read_text().replace(old, new, 1))
    assert (result.exit_code, result.stdout) == (status, "")
    assert words in result.stderr


def test_a_missing_file_is_unreadable():
    result = CliRunner().invoke(main, ["receipt", "show", "absent.json"])
    assert (result.exit_code, "absent.json can't be read" in result.stderr) == (2, True)


def test_show_draws_the_run_in_order(receipt):
    lines = modelreg("show", FROZEN.read_bytes()).stdout.splitlines()
    hashes = [step.output_hash[:12] for step in receipt.steps]
    assert lines[:8] == [
        "credit, run run-1: completed on backup",
        "",
        "│ collect: primary → backup (server)",
        f"● collect  {hashes[0]}  backup",
        "│ verify: refused to go to collect",
        "✗ verify: stopped (transition)",
        f"● verify   {hashes[1]}  backup",
        f"● decide   {hashes[2]}  no model",
    ]


def test_show_obeys_nothing_in_a_receipt(receipt):
    odd = structs.replace(receipt, run_id="[red]\x1b[2J:smile:\n● forged")
    assert "run [red]\\x1b[2J:smile: ● forged" in modelreg("show", odd.to_json()).stdout


def test_both_scenarios_of_the_example_give_one_trace_hash_and_leave_nothing(root, tmp_path, locks):
    def run_example(scenario):
        command = [sys.executable, root / "docs/examples/credit_pipeline.py", "--scenario", scenario]
        return scenario, subprocess.run(command, capture_output=True, check=True)

    with ThreadPoolExecutor() as pool:
        results = list(pool.map(run_example, ("hard", "retry")))
    receipts = {}
    for scenario, result in results:
        assert result.stderr == b""
        receipts[scenario] = receipt = Receipt.from_json(result.stdout)
        receipt.verify()
        assert [(step.name, step.model) for step in receipt.steps] == [
            ("collect_application", "primary"),
            ("verify_income", "backup"),
            ("policy_decision", "backup"),
        ]

    assert receipts["hard"].trace_hash == receipts["retry"].trace_hash
    assert [receipt.switches[0].cause for receipt in receipts.values()] == ["connection", "server"]
    assert receipts["retry"].steps[1].attempts == 4
    folders = (tmp_path, locks, Path(os.environ["XDG_STATE_HOME"]))
    assert [path for folder in folders for path in folder.iterdir()] == []
