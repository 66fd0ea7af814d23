"""What the status page says of budgets, weights, canaries and spend."""

import csv
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from math import comb
from random import Random

import pytest
from click.testing import CliRunner

from registry import ExecutionContext
from registry.cli import main
from registry.status.canaries import p_value
from registry.testing import faults
from tests.budget.test_queues import ONE_AT_A_TIME, Held
from tests.fleet import chain
from tests.gateway.site import Site
from tests.gateway.support import PAID, bearer, keys, refusal, until, write_config

DAY = 86_400
ROLES = keys(ops={"role": "admin"}, eye={"role": "monitor"}, app={"team": "ward"}, dev={"team": "lab"})
ROLES |= {"teams": {"ward": {"monthly-usd": 50}, "lab": {}}}


def alerts(web, key=None):
    return [each["text"] for each in web.get("/status.json", headers=bearer(key)).json()["alerts"]]


@pytest.mark.parametrize(("tokens", "says"), [(960, "refuses calls"), (200, "refused a call")])
def test_a_refused_user_is_named_with_the_budget_whoever_spent_more_yesterday(
    site, pair, clock, tokens, says
):
    pair[0].always(faults.answer(usage=(1, tokens)))
    page = site(chain(pair[0], models={"a": PAID}, **{"per-user": {"daily-usd": 1}}))
    for number in range(11):
        page.chat(user=f"old-{number}", max_tokens=tokens)
    clock.advance(DAY)
    assert [page.chat(user="new", max_tokens=990).status_code for _ in range(2)] == [200, 429]
    assert "a: over the daily budget of user new" in page.open()
    assert page.header() == [f"The daily budget of user new {says}"]
    assert "User new" in page.card("Budgets")


def test_a_refused_user_outlasts_the_latest_calls_and_is_named_only_to_those_who_may_know(gateway, pair):
    web = gateway(chain(pair[0], models={"a": PAID}, gateway=ROLES, **{"per-user": {"daily-usd": 1}}))
    web.chat(key="dev-secret", max_tokens=9)
    (answered,) = web.container.usage().recent()
    web.chat(key="app-secret", user="kim", max_tokens=5000)
    for _ in range(300):
        web.container.usage_writer().record(answered)
    named = ["The daily budget of user team:ward/kim refused a call"]
    assert [alerts(web, f"{name}-secret") for name in ("ops", "app", "eye", "dev")] == [
        named,
        named,
        ["The daily budget of a user refused a call"],
        [],
    ]


@pytest.mark.parametrize("position", [0, 12])
def test_one_call_that_is_too_large_is_a_note(gateway, pair, position):
    web = gateway(chain(pair[0], models={"a": PAID}, **{"daily-usd": 2}))
    for number in range(13):
        web.chat(max_tokens=100_000 if number == position else 10)
    report = web.get("/status.json").json()
    (tier,), (alert,) = report["tiers"], report["alerts"]
    assert (alert["health"], alert["text"]) == ("degraded", "The total daily budget refused a call")
    assert (tier["health"], tier["answered"]) == ("healthy", [["a", 12], [None, 1]])


@pytest.mark.parametrize(("backups", "answerer"), [([], None), (["b"], "b")])
def test_a_key_whose_budget_is_spent_is_served_by_no_paid_model(gateway, pair, clock, backups, answerer):
    pair[0].always(faults.answer(usage=(1, 900)))
    callers = keys(ward={"daily-usd": 1}, ops={"role": "admin"})
    web = gateway(chain(*pair, layer={"backups": backups}, models={"a": PAID}, gateway=callers))
    for name in "ward", "ward", "ops":
        web.chat(key=f"{name}-secret", max_tokens=900)
        clock.advance(1)
    pages = [web.get("/status.json", headers=bearer(f"{name}-secret")).json() for name in ("ward", "ops")]
    last = [page["tiers"][0]["last_call"] for page in pages]
    assert [(each["model_id"], each["cause"]) for each in last] == [(answerer, "over budget"), ("a", "")]
    assert ("Layer 1 is over budget" in alerts(web, "ward-secret")) == (not backups)


def test_weights_show_as_shares(gateway, browser, pair, serve):
    page = Site(gateway(chain(*pair, serve(models=["c"]), layer={"weights": {"b": 3, "c": 1}})), "", browser)
    page.chat(times=4)
    text = page.open()
    shown = ("75% by weight", "25% by weight", "Layer 1 by weight")
    assert [each for each in shown if each not in text] == [] and "primary" not in text


def test_a_call_keeps_its_reason_when_the_weights_are_edited(gateway, pair, tmp_path):
    state = str(tmp_path / "state.db")
    for layer in {"weights": {"b": 1}}, {}, {"weights": {"a": 1}}:
        web = gateway(chain(*pair, layer=layer, state=state))
        web.chat()
        calls = web.get("/status.json").json()["calls"]
    assert sorted((call["model_id"], call["why"]) for call in calls) == [
        ("a", "Layer 1 by weight"),
        ("a", "Layer 1 primary"),
        ("b", "Layer 1 by weight"),
    ]


@pytest.mark.parametrize("tokens", [850, 990])
def test_a_budget_that_refuses_a_dear_model_leaves_a_cheap_one_and_its_tier_alone(gateway, pair, tokens):
    pair[0].always(faults.answer(usage=(1, tokens)))
    models = {"a": PAID, "b": {"price": {"input": 0, "output": 1}}}
    web = gateway(chain(*pair, models=models, **{"daily-usd": 1}))
    assert [web.chat(max_tokens=tokens).json()["model"] for _ in range(5)] == ["a", *"bbbb"]
    report = web.get("/status.json").json()
    assert [model["finding"]["health"] for model in report["tiers"][0]["models"]] == ["degraded", "healthy"]
    assert alerts(web) == ["The total daily budget refuses calls"]


def test_each_model_is_shown_with_the_budget_that_refused_it_also_before_an_escalation(gateway, pair, serve):
    models = {"a": PAID, "c": {"price": {"input": 0, "output": 1}}}
    layer = {"backups": ["b"], "escalate": {"to": "layer2"}}
    budgets = {"monthly-usd": 1, "per-user": {"daily-usd": 0.001}}
    layer2 = {"model": "c", "backup": "d"}
    web = gateway(chain(*pair, serve(), serve(), models=models, layer=layer, layer2=layer2, **budgets))
    context = ExecutionContext(tier=1, user_id="kim")
    web.container.client().chat("Hi", context, max_tokens=2000, accept=lambda reply: reply.model_id == "d")
    (call,) = web.get("/status.json").json()["calls"]
    assert [(step["model"], step["result"]) for step in call["steps"]] == [
        ("a", "over the total monthly budget"),
        ("c", "over the daily budget of user kim"),
        ("b", "escalated"),
        ("d", "answered"),
    ]


def test_a_routed_call_asked_for_no_tier(gateway, pair):
    routing = {"intent-routing": {"enabled": True, "intents": {"hi": {"words": ["hello"], "tier": 2}}}}
    web = gateway(chain(*pair, layer2="b", **routing))
    web.chat("auto")
    (call,) = web.get("/status.json").json()["calls"]
    assert (call["asked_for"], call["why"]) == ("auto", "Layer 2 primary, for intent hi")


def test_the_attempt_that_was_cut_is_named_though_another_wrote_more(gateway, pair):
    pair[0].script(faults.cut(1))
    pair[1].always(faults.answer("", usage=(1, 500)))
    web = gateway(chain(*pair, **{"stream-recovery": "continue"}))
    web.chat(stream=True)
    (call,) = web.get("/status.json").json()["calls"]
    assert [step["model"] for step in call["steps"] if step["result"].startswith("cut")] == ["a"]


def test_a_request_that_is_refused_unread_keeps_its_model_and_user(gateway, pair):
    web = gateway(chain(*pair, layer2="b"))
    assert web.chat("layer2", user="kim", n=3).status_code == 400
    (call,) = web.get("/status.json").json()["calls"]
    assert (call["asked_for"], call["user_id"]) == ("layer2", "kim")


def test_a_cache_hit_has_the_cache_as_its_server_and_is_no_prompt_that_left(gateway, pair):
    web = gateway(chain(pair[0], cache={"ttl-ms": 60_000}, runtimes={"on-a": {"local": False}}))
    for _ in range(2):
        web.chat(temperature=0)
    report = web.get("/status.json").json()
    assert [call["steps"][0]["server"] for call in report["calls"]] == ["the cache", f"{pair[0].url}/v1"]
    assert [(row["server"][:9], row["clear"]) for row in report["month"]["destinations"]] == [
        ("on-a (htt", 1),
        ("the cache", 0),
    ]


def test_a_canary_that_cuts_streams_is_flagged_beside_its_primary(gateway, browser, pair, clock):
    pair[1].script(*[faults.cut(2), faults.answer()] * 40)
    canary = {"backups": [], "canary": {"model": "b", "percent": 50}}
    page = Site(gateway(chain(*pair, layer=canary)), "", browser)
    for number in range(60):
        page.chat(stream=True, user=f"user-{number}")
    clock.advance(600)
    page.open()
    usage = page.web.container.usage().report().canaries[1].usage
    card = " ".join(page.card("Canary of layer1").split())
    assert f"Failed 0.0% {usage.failures / usage.calls:.1%}" in card and "quality" in card
    assert "fails more often than its primary, by more than chance" in card
    assert page.header() == ["The canary b does worse than its primary"]
    assert browser.texts("li .pill") == ["healthy", "degraded"]


def test_the_p_value_is_that_of_the_exact_sum():
    dice = Random(0)
    for _ in range(200):
        n, m = dice.randint(1, 60), dice.randint(1, 60)
        a, b = dice.randint(0, n), dice.randint(0, m)
        counts = range(a, a + b + 1) if a * m >= b * n else range(a + 1)
        tail = sum(comb(n, k) * comb(m, a + b - k) for k in counts) / comb(n + m, a + b)
        assert p_value(a, n, b, m) == pytest.approx(min(2 * tail, 1))


def test_find_and_close_move_the_focus_and_say_when_the_gateway_is_away(gateway, browser, pair, host):
    page = Site(gateway(chain(*pair)), "", browser)
    page.chat(request_id="one")
    page.open(width=390, path="/status#request=one")
    run = browser.evaluate
    assert run("$('#id').getBoundingClientRect().top + scrollY") < 300
    run("$('#id').focus()")
    browser.submit("one")
    until(lambda: run("document.activeElement.id") == "request")
    run("$('#close').click()")
    assert run("[document.activeElement.id, $('#request').hidden]") == ["id", True]
    host.app = None
    browser.submit("")
    browser.wait_for("Request one can't be looked up")


def test_an_expired_key_is_told_so(gateway, browser, pair):
    web = gateway(chain(*pair, gateway=keys(old={"expires": "2001-01-01T00:00:00Z"})))
    browser.open(f"{web.url}/status")
    browser.wait_for("Gateway key")
    browser.submit("old-secret")
    browser.wait_for("This key has expired")


def spend_a_week(chat, server, clock):
    """Calls on Monday 30 November and Wednesday 2 December 2099, and one in the week after."""
    server.always(faults.answer(usage=(1, 500)))
    clock.advance(datetime(2099, 11, 30, 12, tzinfo=UTC).timestamp() - clock.now())
    for key, user, days in ("app", "=1+1", 2), ("app", "kim", 0), ("dev", "lee", 6), ("dev", "lee", 0):
        assert chat(key=f"{key}-secret", user=user, max_tokens=500).status_code == 200
        clock.advance(days * DAY)


def test_last_weeks_dearest_team_is_two_clicks_away_and_leads_to_its_calls(site, pair, clock, tmp_path):
    page = site(chain(pair[0], models={"a": PAID}, gateway=ROLES))
    spend_a_week(page.chat, pair[0], clock)
    page.open("ops-secret", width=390)

    def click(words, then):
        find = f"[...document.querySelectorAll('a')].find(a => a.checkVisibility() && a.text == {words!r})"
        page.browser.evaluate(f"{find}.click()")
        return " ".join(page.browser.wait_for(then).split())

    click("Spend", "1 Dec 2099 to 31 Dec 2099")
    text = click("Last week", "30 Nov 2099 to 6 Dec 2099")
    assert "ward 2 0 $1.00 lab 1 0 $0.50" in text and "a 3 0 $1.50" in text
    assert page.browser.evaluate("document.documentElement.scrollWidth") == 390
    assert page.browser.lowest_contrast() >= 4.5
    page.browser.send("Page.setDownloadBehavior", behavior="allow", downloadPath=str(tmp_path))
    page.browser.evaluate("$('[data-by=user]').click()")
    saved = tmp_path / "spend-by-user-2099-11-30-to-2099-12-06.csv"
    until(lambda: saved.exists() and "'=1+1" in saved.read_text())
    text = click("ward", "Its calls")
    assert "kim" in text and "lee" not in text


@pytest.mark.parametrize("by", ["day", "tier", "model", "team", "caller", "user"])
def test_the_csv_is_that_of_the_command(gateway, pair, clock, tmp_path, by):
    settings = chain(pair[0], models={"a": PAID}, gateway=ROLES, state=str(tmp_path / "state.db"))
    web = gateway(settings)
    spend_a_week(web.chat, pair[0], clock)
    file = write_config(tmp_path / "application.yml", settings)
    page = web.get(f"/spend.csv?by={by}&from=2099-12-01&to=2099-12-31", headers=bearer("ops-secret"))
    ranged = web.get(f"/spend.csv?by={by}&from=2099-12-01&to=2099-12-30", headers=bearer("ops-secret"))
    printed = CliRunner().invoke(main, ["--config", file, "usage", "--month", "2099-12", "--by", by, "--csv"])
    rows = [list(csv.reader(text.splitlines())) for text in (page.text, ranged.text, printed.stdout)]
    assert rows[0] == rows[1] == rows[2] and len(rows[0]) > 1


def test_each_role_sees_only_its_own_spend(gateway, pair, clock):
    web = gateway(chain(pair[0], models={"a": PAID}, gateway=ROLES))
    spend_a_week(web.chat, pair[0], clock)

    def get(name, path):
        return web.get(path, headers=bearer(name and f"{name}-secret"))

    for query in "period=this-month", "period=last-week", "model=a", "team=lab":
        texts = [get(name, f"/spend.json?{query}").text for name in ("ops", "eye", "app")]
        assert [("lee" in text, "127.0.0.1" in text) for text in texts] == [
            (True, True),
            *[(False, False)] * 2,
        ]
    assert "lee" not in get("app", "/spend.csv?by=user").text
    assert get("app", "/spend.json").json()["total"]["calls"] == 1
    for path in "/spend.csv?by=user", "/spend.json?user=lee":
        assert refusal(get("eye", path)) == (403, "role_not_allowed")
        assert get(None, path).status_code == 401
    for query in "from=soon", "from=2099-12-09&to=2099-12-01", "from=2000-01-01", "period=ever", "by=total":
        assert get("ops", f"/spend.csv?{query}").status_code == 400


def test_a_queue_shows_while_a_call_waits_in_it(gateway, browser, serve):
    server = serve().script(held := Held())
    page = Site(gateway(chain(server, models={"a": ONE_AT_A_TIME})), "", browser)
    assert "Queues" not in page.open()
    with ThreadPoolExecutor(2) as threads:
        for _ in range(2):
            threads.submit(page.chat)
        try:
            until(lambda: page.header() and "Queues" in browser.text())
            assert "model:a rate limit 1 0" in " ".join(page.card("Queues").split())
        finally:
            held.go.set()


def test_the_traffic_is_whole_on_a_months_first_day_and_after_it(gateway, pair, clock):
    web = gateway(chain(*pair))
    clock.advance(datetime(2099, 11, 30, 20, tzinfo=UTC).timestamp() - clock.now())
    counts = []
    for _ in range(5):
        web.chat()
        counts.append(sum(bucket["calls"] for bucket in web.get("/status.json").json()["traffic"]))
        clock.advance(10 * 3600)
    assert counts == [1, 2, 3, 3, 3]
