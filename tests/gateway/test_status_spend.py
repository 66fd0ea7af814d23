"""The status page's tables of spend, in the real browser."""

import pytest

from registry.testing import faults
from tests.fleet import chain
from tests.gateway.support import PAID, bearer, keys

CALLERS = keys(ops={"role": "admin"}, app={"team": "ward"}, dev={"team": "lab"})
CALLERS |= {"teams": {"ward": {}, "lab": {}}}


@pytest.mark.parametrize("at_once", [100, 0], ids=["few calls", "many calls"])
def test_each_table_has_cache_hits_and_the_saving_and_leads_to_its_calls(site, pair, monkeypatch, at_once):
    monkeypatch.setattr("registry.gateway.status_spend.MAX_CALLS_AT_ONCE", at_once)
    pair[0].always(faults.answer(usage=(1, 500)))
    models = {"a": PAID, "b": {"price": {"input": 0, "output": 3000}}}
    settings = chain(*pair, models=models, layer2="b", gateway=CALLERS, cache={"ttl-ms": 60_000})
    page = site(settings | {"budget-timezone": "Asia/Kathmandu"})
    for key, user in ("app", "kim"), ("app", "kim"), ("dev", "lee"):
        assert page.chat(key=f"{key}-secret", user=user, max_tokens=500, temperature=0).status_code == 200
    monkeypatch.delattr("registry.usage.days.Days._rows_from_records")
    page.open("ops-secret")
    page.browser.evaluate("location.hash = 'spend&period=last-7-days'")
    page.browser.wait_for("By team")
    page.browser.wait_for("kim")
    assert "Team Calls Failed Fell back Cache hits Tokens Saved Cost" in " ".join(
        page.card("By team").split()
    )
    for title in "By team", "By key", "By user":
        assert " 2 0 0 1 501 $1.00 $0.50" in " ".join(page.card(title).split())
    assert "a 3 0 1 1,002 $2.00 $1.00" in " ".join(page.card("By model").split())
    page.browser.evaluate("[...document.querySelectorAll('#figures a')].find(a => a.text == 'ward').click()")
    page.browser.wait_for("team ward ×")
    page.browser.wait_for("from the cache")
    assert "lee" not in page.browser.wait_for("kim")
    path = f"{page.prefix}/spend.json?period=last-7-days&caller=dev&details"
    others = page.web.get(path, headers=bearer("app-secret")).json()
    assert (others["total"]["calls"], others["calls"]) == (0, [])
