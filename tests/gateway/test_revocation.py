import json
from hashlib import sha256

import pytest
import yaml
from click.testing import CliRunner

from registry.cli import main
from tests.fleet import chain
from tests.gateway.support import PAID, Web, keys, until, write_config

KEYS = {
    "plain": "    ward: {key: plain-secret, team: ward}\n",
    "hashed": f"    kim:\n      key-sha256: {sha256(b'hashed-secret').hexdigest()}\n      user: kim\n",
    "variable": '    lab: {key: "${LAB_KEY}", team: lab}\n',
    "file": '    desk: {key: "${file:desk.txt}", team: desk}\n',
}
MISTAKES = {
    "a budget is left out": ("monthly-usd: 5\n", ""),
    "an unknown key": ("monthly-usd", "montly-usd"),
    "an unknown team": ("role: admin", "role: admin, team: nobody"),
    "not YAML": ("monthly-usd: 5", "monthly-usd: [5"),
}


@pytest.fixture
def live(gateway, serve, tmp_path, clock, monkeypatch):
    monkeypatch.setenv("LAB_KEY", "variable-secret")
    (tmp_path / "desk.txt").write_text("file-secret\n")
    text = yaml.safe_dump(chain(serve(), models={"a": PAID}))
    text += "monthly-usd: 5\ngateway:\n  teams: {ward: {daily-usd: 4}, lab: {}, desk: {}}\n  keys:\n"
    text += "".join(KEYS.values()) + "    ops: {key: ops-secret, role: admin}\n"
    web = gateway(file=(file := write_config(tmp_path / "live.yml", text)))

    def refused_after(edit):
        write_config(file, edit)
        clock.advance(2)
        return [name for name in KEYS if web.chat(key=f"{name}-secret", max_tokens=9).status_code == 401]

    web.text, web.refused_after = text, refused_after
    return web


@pytest.mark.parametrize("mistake", MISTAKES.values(), ids=MISTAKES)
def test_a_removed_key_stops_though_the_edit_is_refused(live, mistake):
    text, removed = live.text.replace(*mistake), []
    assert live.refused_after(text) == []
    for name, lines in KEYS.items():
        text = text.replace(lines, lines.replace("    ", "    #") if name == "plain" else "")
        removed.append(name)
        assert live.refused_after(text) == removed
    assert live.refused_after("") == removed
    assert "revoked" in live.chat(key="plain-secret").text and "Send a key" in live.chat().text
    assert live.metric("config_edit_refused", "ops-secret") == 1

    assert live.refused_after(live.text) == []
    assert live.metric("config_edit_refused", "ops-secret") == 0


@pytest.mark.parametrize("mistake", MISTAKES.values(), ids=MISTAKES)
def test_a_replaced_secret_stops_though_the_edit_is_refused(live, mistake, tmp_path):
    (tmp_path / "desk.txt").write_text("newer\n")
    assert live.refused_after(live.text.replace(*mistake).replace("plain-secret", "new")) == ["plain", "file"]


@pytest.mark.parametrize("blank", ["", "# later\n"])
def test_a_blank_file_revokes_nothing(live, blank):
    assert live.refused_after(blank) == []


@pytest.mark.parametrize("guard", [", team: ward", "daily-usd: 4", "      user: kim\n"])
def test_an_edit_never_drops_a_team_or_a_user_by_leaving_it_out(live, guard):
    live.refused_after(live.text.replace(guard, ""))
    assert "is now left out" in live.container.registry().reload_error


def test_idle_workers_follow_each_edit_and_check_shows_a_refused_one(launch, serve):
    settings = chain(serve(models=["a"]), state="state.db", models={"a": PAID})
    web = launch(settings | {"monthly-usd": 5, "gateway": keys(old={}, kim={}, ops={})}, "--workers", "2")
    web.await_workers(2)

    def logged_by_all(words):
        until(lambda: web.log.read_text().count(words) >= 3)

    def statuses(key):
        for _ in range(8):
            with Web(web.url) as fresh:
                yield fresh.chat(key=key, max_tokens=9).status_code

    def check():
        result = CliRunner().invoke(main, ["--config", str(web.config), "check", "--json"])
        return result.exit_code, [each["problem"] for each in json.loads(result.stdout)["refused_edits"]]

    write_config(web.config, settings | {"monthly-usd": 5, "gateway": keys(kim={}, ops={}, new={})})
    logged_by_all("Reloaded")
    write_config(web.config, settings | {"gateway": keys(ops={}, new={})})
    logged_by_all("it revokes the key kim")
    assert [set(statuses(f"{name}-secret")) for name in ("old", "kim", "new")] == [{401}, {401}, {200}]

    until(lambda: check()[1])
    status, (problem,) = check()
    assert status == 1 and "'monthly-usd' was set" in problem
    write_config(web.config, settings | {"monthly-usd": "off", "gateway": keys(ops={})})
    until(lambda: check() == (0, []))
