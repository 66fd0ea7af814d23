"""Incidents as an operator meets them: in a browser, at /health/ready and in `modelreg check`."""

import asyncio
import json
import time

import httpx
import pytest
from click.testing import CliRunner

from registry import ExecutionContext
from registry.cli import main
from registry.testing import faults
from tests.fleet import chain, dead
from tests.gateway.site import Site
from tests.gateway.support import CHAT, PAID, bearer, keys, question, until, write_config

WELL = ["No known fault"]


@pytest.mark.parametrize(
    ("status", "cause", "serves"),
    [
        (401, "key refused", "got no answer: key refused\n"),
        (429, "rate limited", "answered by b, as a fallback (rate limited)"),
        (400, "request rejected", "answered by b, as a fallback (request rejected)"),
    ],
)
def test_refused_calls_flag_the_model_and_the_card_says_who_serves(site, pair, status, cause, serves):
    pair[0].always(faults.error(status))
    page = site(chain(*pair))
    page.chat(times=12)
    page.open()
    assert page.header() == [*["Layer 1 is down"] * (status == 401), f"a: {cause}"]
    assert f"Its last 12 calls got no answer: {cause}" in page.card("Layer 1") and serves in page.card(
        "Layer 1"
    )
    pair[0].always(faults.answer())
    page.chat()
    assert page.header() == WELL and "was answered by a" in page.card("Layer 1")


def test_callers_who_give_up_on_a_hung_server_are_a_warning_and_are_counted(site, pair):
    pair[0].always(faults.hang())
    page = site(chain(*pair))

    async def give_up():
        async with httpx.AsyncClient(base_url=page.web.url, verify=False) as client:
            calls = asyncio.gather(*[client.post(page.prefix + CHAT, json=question()) for _ in range(10)])
            await asyncio.to_thread(pair[0].wait_for_requests, 10, 30)
            calls.cancel()
            await asyncio.wait([calls])

    asyncio.run(give_up())
    until(lambda: len(page.web.container.usage().recent()) == 10)
    text = page.open()
    assert page.header() == ["Layer 1 is down", "a: the caller gave up"]
    assert text.count("Unanswered: the caller gave up") == 10
    assert "Unanswered 100.0% 10 calls, 10 given up" in " ".join(text.split())


@pytest.mark.parametrize(
    ("top", "own", "named"),
    [({"monthly-usd": 1}, {}, "total monthly budget"), ({}, {"daily-usd": 1}, "daily budget of key ward")],
)
def test_a_budget_that_refuses_calls_says_so_in_words(site, pair, top, own, named):
    pair[0].always(faults.answer(usage=(1, 850)))
    page = site(chain(pair[0], models={"a": PAID}, gateway=keys(ops={"role": "admin"}, ward=own), **top))
    assert page.chat(key="ward-secret", max_tokens=900).status_code == 200
    page.open("ops-secret")
    assert page.header() == [f"The {named} is 85% spent"] and "It is 85% spent" in page.card("Budgets")
    assert page.chat(key="ward-secret", max_tokens=900).status_code == 429
    assert f"The {named} refuses calls" in page.header()
    assert "It refuses calls that could cost more than is left" in page.card("Budgets")
    assert f"a: over the {named}" in page.card("Recent calls")


def test_the_operator_sees_users_budgets_and_a_tenant_does_not(site, pair):
    pair[0].always(faults.answer(usage=(1, 850)))
    gateway = keys(ops={"role": "admin"}, ward={"layers": [1]})
    page = site(chain(pair[0], models={"a": PAID}, gateway=gateway, **{"per-user": {"daily-usd": 1}}))
    assert page.chat(key="ops-secret", max_tokens=900, user="dr-lee").status_code == 200
    page.open("ops-secret")
    until(lambda: "dr-lee" in page.card("Budgets"))
    assert "It is 85% spent" in page.card("Budgets")
    assert "dr-lee" not in page.web.get("/status.json", headers=bearer("ward-secret")).text


def test_a_refused_edit_is_in_the_header_with_one_mistake_to_a_line(site, pair, tmp_path, clock):
    file = write_config(tmp_path / "application.yml", chain(*pair))
    page = site(file=file)
    page.open()
    write_config(file, chain(*pair, retries="many", **{"timeout-ms": "long"}))
    until(lambda: clock.advance(1) or page.header() == ["The last edit was refused"])
    lines = page.browser.texts(".problem li")
    assert len(lines) == 3 and "timeout-ms" in lines[1] and "retries" in lines[2]


def test_the_header_names_each_tier_that_is_down_and_any_model_however_far_down_the_list(site, serve):
    names = [f"m{number}" for number in range(1, 31)]
    crowd = serve(models=names).always(faults.error())
    settings = chain(dead(serve()), dead(serve()), crowd, layer={"backups": []}, layer2="b")
    del settings["models"]["c"]
    settings["models"] |= {name: {"runtime": "on-c"} for name in names}
    page = site(settings)
    page.chat("m26", times=5)
    page.open()
    assert {"Layer 1 is down", "Layer 2 is down", "m26: breaker open"} <= set(page.header())
    assert "m26" in page.card("Other models") and "and 5 more" in page.card("Other models")


def test_with_no_traffic_a_dead_server_stays_down_and_one_that_returns_is_healthy(site, pair, clock):
    page = site(chain(dead(pair[0])))
    page.chat(times=2)
    page.open()
    for seconds in (0, 61, 720):
        clock.advance(seconds)
        assert page.header() == ["Layer 1 is down", "a: no connection"] and not page.ready()
    pair[0].start()
    clock.advance(10)
    until(lambda: page.header() == WELL)
    assert page.browser.texts("li .pill") == ["healthy"] and page.ready()
    pair[0].stop()
    clock.advance(300)
    until(lambda: page.header() != WELL)


def test_looking_does_not_change_routing(site, pair):
    page = site(chain(dead(pair[0]), pair[1]))
    page.open()
    assert page.header() == ["a: no connection"] and page.ready()
    pair[0].start()
    assert page.chat().json()["model"] == "a"
    assert page.header() == WELL


def test_a_request_is_found_by_its_id_and_has_a_link(site, pair):
    pair[0].script(faults.error())
    page = site(chain(*pair))
    page.chat(request_id="ticket-4711")
    assert page.chat("nonesuch", request_id="ticket-4712").status_code == 404
    assert "ticket-4711" in page.open()
    page.chat(times=21)
    page.browser.evaluate("document.querySelector('#id').focus()")
    page.browser.submit(" ticket-4711 ")
    page.browser.wait_for("Request ticket-4711")
    rows = page.browser.texts("#request tbody tr")
    assert ["server error" in rows[0], pair[0].url in rows[0], "answered" in rows[1]] == [True] * 3
    assert page.browser.evaluate("location.hash") == "#request=ticket-4711"
    page.open(path="/status/#request=ticket-4712")
    assert "Refused: model not found" in page.card("Request ticket-4712")
    assert "No call with this ID" in page.open(path="/status#request=ticket-4713")


def test_a_limited_key_sees_its_own_calls_however_many_others_call(site, pair):
    page = site(chain(*pair, gateway=keys(ops={"role": "admin"}, ward={"layers": [1]})))
    page.chat(key="ward-secret", user="wanda")
    page.chat(key="ops-secret", user="olga", request_id="not-theirs")
    container = page.web.container
    (record,) = container.usage().find("not-theirs")
    for _ in range(1100):
        container.usage_writer().record(record)
    text = page.open("ward-secret", path="/status#request=not-theirs")
    assert "wanda" in text and "olga" not in text and "No call with this ID" in text


def test_a_limited_key_learns_of_its_own_models_only_and_the_true_reason(site, serve):
    private, cloud = serve(models=["secret"]), serve(models=["b"]).script(faults.error(400))
    settings = chain(
        private, cloud, layer={"model": "secret", "backups": []}, layer2="b", **{"monthly-usd": 1}
    )
    settings["models"] = {"secret": {"runtime": "on-a"}, "b": {"runtime": "on-b", **PAID}}
    page = site(settings | {"gateway": keys(ward={"layers": [2]})})
    assert page.chat("layer2", key="ward-secret", max_tokens=5).status_code == 400
    assert page.chat("layer2", key="ward-secret", max_tokens=5000).status_code == 429
    text = page.open("ward-secret")
    assert "The total monthly budget refused a call" in page.header()
    assert "b: over the total monthly budget" in text and "b: request rejected" in text
    data = page.web.get(f"{page.prefix}/status.json", headers=bearer("ward-secret")).text
    assert not any(hidden in text + data for hidden in ("secret", "127.0.0.1", "$1.00", "None is set"))


def test_an_old_call_has_its_date_and_a_cut_stream_its_model(site, pair, clock):
    pair[0].script(faults.cut(2))
    page = site(chain(pair[0]))
    page.chat(stream=True)
    then = time.localtime(clock.now())
    clock.advance(3 * 24 * 3600)
    assert "no connection" not in page.open()
    (row,) = page.browser.texts("#calls tbody tr")
    assert "The answer of a was cut" in row and "a: cut in mid-answer" in row
    assert row.startswith(f"{then.tm_mday} {time.strftime('%b', then)}") and str(then.tm_year) in row


@pytest.mark.parametrize("part", [".chains .name", "#calls a"])
def test_focus_and_selection_outlast_a_refresh(site, pair, part):
    page = site(chain(*pair))
    page.chat(request_id="first")
    page.open()
    run = page.browser.evaluate
    run(f"$('#calls a').focus(), getSelection().selectAllChildren($('{part}'))")
    before = run("String(getSelection())")
    page.chat(times=21)
    run("refresh()")
    assert before and run("[String(getSelection()), document.activeElement.innerText]") == [before, "first"]
    assert "22" in page.browser.texts(".figure") and "held while" in page.card("Recent calls")
    run("document.activeElement.blur(), getSelection().empty(), $('#id').focus(), refresh()")
    assert "first" not in page.card("Recent calls") and run("document.activeElement.id") == "id"


def test_on_a_phone_each_reason_is_on_the_screen(site, pair):
    page = site(chain(dead(pair[0]), pair[1]))
    page.chat(user="u" * 200, request_id="r" * 128)
    assert "a: no connection" in page.open(width=390, path=f"/status#request={'r' * 128}")
    rights = (
        "[...document.querySelectorAll('main *, header *')].map(each => each.getBoundingClientRect().right)"
    )
    assert page.browser.evaluate(f"Math.max(document.documentElement.scrollWidth, ...{rights})") == 390


def test_a_frozen_gateway_is_said_to_be_so_within_ten_seconds(site, pair, host):
    page = site(chain(*pair))
    page.open()
    assert page.header() == WELL
    app, thawed = host.app, asyncio.Event()

    async def frozen(*request):
        await thawed.wait()
        await app(*request)

    host.app = frozen
    page.browser.advance(10)
    assert "All below is out of date" in page.browser.texts("#verdict")[0]
    assert page.browser.lowest_contrast() >= 4.5
    host.loop.call_soon_threadsafe(thawed.set)
    assert page.header() == WELL


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_meets_wcag_aa(gateway, browser, pair, serve, scheme):
    pair[1].always(faults.error(400))
    page = Site(gateway(chain(dead(pair[0]), pair[1], serve(models=["c"]))), "", browser)
    page.chat(times=3, request_id="one")
    page.open(scheme=scheme, path="/status#request=one")
    assert browser.texts("li .pill") == ["down", "degraded", "healthy"] and browser.lowest_contrast() >= 4.5


def test_new_features_show_only_where_they_are_configured(gateway, browser, pair):
    labels = ["Tier vision", "canary for 50%", "today", "Cache hits", "Escalations", "Hedges"]
    plain = Site(gateway(chain(*pair)), "", browser).open()
    rules = {"cache": {"ttl-ms": 60_000}, "hedge-after-ms": 9000, "escalate": {"to": "vision"}}
    vision = {"model": "a", "canary": {"model": "b", "percent": 50}}
    page = Site(gateway(chain(*pair, layer=rules, tiers={"vision": vision}, **{"daily-usd": 5})), "", browser)
    page.chat(times=2, temperature=0)
    page.chat("vision")
    rich = page.open()
    assert [label for label in labels if label in plain or label not in rich] == []
    assert "Cache hits 33.3% 1" in " ".join(rich.split())


def test_readiness_follows_the_calls_but_gives_the_next_call_a_chance(gateway, pair, clock):
    pair[0].always(faults.error(400))
    web = gateway(chain(pair[0]))
    codes = []
    for fault, seconds in ((400, 0), (401, 0), (None, 61)):
        for _ in range(3 if fault else 0):
            pair[0].always(faults.error(fault))
            web.chat()
        clock.advance(seconds)
        codes.append(web.get("/health/ready").status_code)
    assert codes == [200, 503, 200]


def test_a_model_that_fails_every_other_call_is_degraded(gateway, pair):
    pair[0].script(*[faults.error(), faults.answer()] * 4)
    web = gateway(chain(*pair))
    for _ in range(8):
        web.chat()
    finding = web.get("/status.json").json()["tiers"][0]["models"][0]["finding"]
    assert (finding["health"], finding["problem"]) == (
        "degraded",
        "4 of its last 8 calls got no answer: server error",
    )


def test_check_knows_what_another_process_met_until_the_key_changes(gateway, pair, tmp_path):
    def check(key):
        settings = chain(*pair, runtimes={"on-a": {"api-key": key}}, state=str(tmp_path / "state.db"))
        write_config(tmp_path / "application.yml", settings)
        return settings, CliRunner().invoke(main, ["check", "--json"])

    pair[0].always(faults.error(401))
    web = gateway(check("old-key")[0])
    for _ in range(12):
        web.chat()
    for _ in range(30):
        web.chat("b")
    web.container.flush()
    result = check("old-key")[1]
    problem = {"problem": "a: its last 12 calls got no answer: key refused", "fatal": True}
    assert (result.exit_code, json.loads(result.stdout)["calls"]) == (1, [problem])
    assert check("new-key")[1].exit_code == 0


def test_a_store_that_is_down_is_in_the_header(gateway, browser, pair, redis_server):
    page = Site(gateway(chain(*pair, state=redis_server.url)), "", browser)
    page.open()
    redis_server.stop()
    assert page.header() == ["The state store cannot be read"] and page.ready()


def test_escalations_and_streams_that_callers_stop_are_no_fault_of_a_model(gateway, pair):
    web = gateway(chain(*pair, layer={"backups": [], "escalate": {"to": "layer2"}}, layer2="b"))
    client, first_tier = web.container.client(), ExecutionContext(tier=1)
    for _ in range(3):
        client.chat("hi", first_tier, accept=lambda reply: reply.model_id == "b")
    pair[1].always(faults.stall(1))
    for _ in range(3):
        with client.stream("hi", ExecutionContext(tier=2)) as stream:
            next(iter(stream))
    report = web.get("/status.json").json()
    reasons = {call["why"] for call in report["calls"]}
    assert (report["alerts"], reasons) == (
        [],
        {"The caller stopped the answer of b", "Escalated from Layer 1"},
    )
