import json

import pytest
from fastapi import FastAPI
from fastapi.responses import HTMLResponse

from registry.testing import faults
from tests.fleet import chain, dead
from tests.gateway.support import CHAT, PAID, keys, question, until

MARKUP = '<img src=x onerror="window.ran=1"><script>window.ran=1</script>'


@pytest.fixture
def outage(serve):
    backup = serve(models=["b"]).always(faults.answer(usage=(10, 1500)))
    settings = chain(dead(serve()), backup, models={"b": PAID}, breaker={"failure-threshold": 1})
    return settings | {"monthly-usd": 20}


def test_it_shows_health_spend_traffic_and_why(gateway, browser, outage):
    web = gateway(outage)
    web.chat(user="ann")
    web.chat()
    browser.open(f"{web.url}/status")
    text = browser.wait_for("Recent calls")

    for expected in ("breaker open", "$3.00 of $20.00", "Layer 1 backup", "a: no connection", "ann"):
        assert expected in text
    assert browser.evaluate("[...document.querySelectorAll('li .pill')].map(p => p.innerText)") == [
        "down",
        "healthy",
    ]
    assert browser.evaluate("document.querySelector('.chart .fallback').offsetHeight") > 50
    fetched = {each["request"]["url"] for each in browser.seen("Network.requestWillBeSent")}
    assert fetched - {"data:,"} == {f"{web.url}/status", f"{web.url}/status.json"}
    assert not browser.seen("Runtime.exceptionThrown") + browser.seen("Log.entryAdded")


def test_it_follows_new_calls_and_says_when_the_gateway_fails(gateway, browser, serve, host):
    web = gateway(chain(serve()))
    browser.open(web.url)
    browser.wait_for("None yet")
    web.chat(user="ann")
    browser.advance(5)
    browser.wait_for("ann")
    host.app = HTMLResponse("Bad gateway", 502)
    browser.evaluate("refresh()")
    assert "ann" in browser.wait_for("The gateway does not answer")


def test_users_and_servers_text_stays_text(gateway, browser, serve):
    failing = serve().always(faults.error(500, MARKUP))
    settings = chain(failing, serve(), layer={"backups": [MARKUP]}, breaker={"failure-threshold": 1})
    settings["models"][MARKUP] = {"runtime": "on-b"}
    web = gateway(settings)
    web.chat(user=f"user {MARKUP}")
    browser.open(f"{web.url}/status")
    assert f"user {MARKUP}" in browser.wait_for("Recent calls")
    assert browser.evaluate("[document.querySelectorAll('img, main script').length, 'ran' in window]") == [
        0,
        False,
    ]


def test_it_asks_for_a_key(gateway, browser, outage):
    web = gateway(outage | {"gateway": keys(ops={"role": "admin"}, ward={"layers": [1]})})
    web.chat(key="ops-secret", user="olga")
    browser.open(f"{web.url}/status")
    assert "Layer 1" not in browser.wait_for("Gateway key")
    browser.submit("wrong")
    browser.wait_for("That key was refused")
    browser.submit("ops-secret")
    assert "olga" in browser.wait_for("Forget key ops")
    assert "ops-secret" not in browser.evaluate("location.href + document.documentElement.outerHTML")

    browser.evaluate("document.querySelector('#forget').click()")
    assert "olga" not in browser.wait_for("Gateway key")
    browser.submit("ward-secret")
    assert "olga" not in browser.wait_for("Forget key ward")


def test_a_monitor_sees_teams_and_no_calls(gateway, browser, serve):
    callers = keys(eye={"role": "monitor"}, app={"team": "radiology"}) | {"teams": {"radiology": {}}}
    web = gateway(chain(serve(), gateway=callers))
    web.chat(key="app-secret", user="olga")
    browser.open(f"{web.url}/status")
    browser.wait_for("Gateway key")
    browser.submit("eye-secret")
    shown = browser.wait_for("Forget key eye (monitor)")
    assert ("radiology" in shown, "olga" in shown, "Recent calls" in shown) == (True, False, False)


def test_it_fits_a_phone_when_mounted(gateway, browser, outage):
    def mounted(gateway_app):
        app = FastAPI()
        app.mount("/llm", gateway_app)
        return app

    web = gateway(outage, wrap=mounted)
    web.post(f"/llm{CHAT}", json=question(user="u" * 200)).raise_for_status()
    browser.open(f"{web.url}/llm", width=360, scheme="dark")
    browser.wait_for("Recent calls")
    assert browser.evaluate("document.documentElement.scrollWidth") == 360


def test_another_sites_page_cannot_call_or_read(gateway, browser, serve):
    upstream = serve()
    web, site = gateway(chain(upstream)), serve()
    browser.open(site.url)
    until(lambda: browser.evaluate("location.origin") == site.url)
    post = {"method": "POST", "body": json.dumps(question())}

    def fetch(path, **options):
        return browser.evaluate(
            f"fetch('{web.url}{path}', {json.dumps(options)}).then(r => r.type, () => 'blocked')"
        )

    assert (
        fetch("/status.json")
        == fetch(CHAT, **post, headers={"content-type": "application/json"})
        == "blocked"
    )
    fetch(CHAT, **post, mode="no-cors")
    assert not upstream.requests
    assert web.metric("gateway_errors_total", code="origin_not_allowed") == 3
