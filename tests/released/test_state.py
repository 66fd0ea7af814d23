"""What the released code itself has stored opens whole."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import pytest
import yaml
from click.testing import CliRunner

from registry import ExecutionContext, create_container
from registry.cli import main
from registry.testing import faults
from tests.fleet import chain

WRITER = """
import msgspec, registry
from decimal import Decimal
assert not hasattr(registry, "use_context")
container = registry.create_container()
with container.client() as client:
    for n in range(12):
        allowance = registry.Allowance("ward", monthly_usd=Decimal(5)) if n % 3 == 0 else None
        client.chat("hi", registry.ExecutionContext(tier=n % 2 + 1, user_id=f"u{n % 4}", allowance=allowance))
        container.flush()
    usage = container.usage()
    print(msgspec.json.encode([usage.report(), usage.recent()]).decode())
"""


@pytest.fixture(params=["sqlite", "redis"])
def configured(request, serve):
    state = request.getfixturevalue("redis_server").url if request.param == "redis" else "state.db"
    first, priced = serve(), {"price": {"input": 3, "output": 7}}
    first.script(faults.error(500))
    settings = chain(first, serve(), models={"a": priced, "b": priced}, state=state, layer2="b")
    Path("application.yml").write_text(yaml.safe_dump(settings | {"monthly-usd": 10}))


def within(new, old):
    """`new` without the fields that were added since."""
    if isinstance(old, dict):
        return {key: within(new[key], value) for key, value in old.items()}
    return [within(*pair) for pair in zip(new, old, strict=True)] if isinstance(old, list) else new


def test_the_ledger_and_spend_carry_over_and_gain_tiers_and_callers(configured, run_released):
    old = json.loads(run_released("-c", WRITER))
    containers = [create_container() for _ in range(4)]
    with ThreadPoolExecutor(4) as threads:
        reports = list(threads.map(lambda each: each.usage().report(), containers))
    container = containers[0]
    assert within(json.loads(msgspec.json.encode([reports[0], container.usage().recent()])), old) == old
    container.client().chat("hi", ExecutionContext(tier=2))
    report = container.usage().report()
    assert {row.name: row.calls for row in report.by_tier} == {"layer1": 6, "layer2": 7}
    assert {row.name: row.calls for row in report.by_caller} == {"ward": 4, None: 9}
    assert report.budgets[0].spent == report.total.cost > reports[0].total.cost
    for each in containers:
        each.release()


def test_a_batch_that_it_finished_is_not_paid_for_again(serve, run_released):
    server = serve()
    Path("application.yml").write_text(yaml.safe_dump(chain(server)))
    Path("rows.jsonl").write_text('{"prompt": "one"}\n{"prompt": "two"}\n')
    command = ["batch", "rows.jsonl", "--tier", "1", "-o", "out.jsonl"]
    run_released("-m", "registry", *command)
    written = Path("out.jsonl").read_text()
    assert CliRunner().invoke(main, command).exit_code == 0
    assert (Path("out.jsonl").read_text(), len(server.requests)) == (written, 2)
