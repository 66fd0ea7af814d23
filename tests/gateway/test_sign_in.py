import logging
import time
from threading import Event

import jwt
import pytest

from registry import ConfigError, create_container
from registry.testing import faults
from tests.fleet import chain
from tests.gateway.issuer import Issuer
from tests.gateway.support import PAID, bearer, keys, refusal, until, write_config

TEAMS = {"ward": {"groups": ["ward-staff"]}, "lab": {"groups": ["Lab Staff"]}}


@pytest.fixture
def issuer():
    with Issuer() as issuer:
        yield issuer


@pytest.fixture
def signed(gateway, serve, issuer):
    def start(oidc=None, teams=TEAMS, **more):
        return gateway(
            chain(serve(), gateway={"oidc": issuer.settings | (oidc or {}), "teams": teams} | more)
        )

    return start


def own_report(web, token):
    return web.get("/status.json", headers=bearer(token)).json()


def test_each_bad_token_gets_a_clear_refusal_and_shows_nowhere(signed, issuer, caplog):
    caplog.set_level(logging.DEBUG, "modelreg")
    web, now = signed(**keys(ops={"role": "admin"})), time.time()
    cases = [
        (issuer.token(exp=now - 2), 401, "expired"),
        (issuer.token(exp=now - 600), 401, "expired"),
        (issuer.token(exp=None), 401, "lacks the claim 'exp'"),
        (issuer.token(nbf=now + 300), 401, "not valid yet"),
        (issuer.token(aud="account"), 401, "another audience"),
        (issuer.token(aud=None), 401, "lacks the claim 'aud'"),
        (issuer.token(iss=issuer.url[:-1]), 401, "another issuer"),
        (issuer.token("second", kid="first"), 401, "not signed by"),
        (issuer.token("ec", kid="first"), 401, "not signed by"),
        (issuer.token("second"), 401, "not signed by"),
        (jwt.encode(issuer.claims(), "s" * 32, "HS256", {"kid": "first"}), 401, "not signed with"),
        (jwt.encode(issuer.claims(), None, "none"), 401, "not signed with"),
        (issuer.token(sub=None), 401, "names no user"),
        (issuer.token(note="x" * 30_000), 401, "larger than"),
        (issuer.token()[5:], 401, "well-formed"),
        (issuer.token(groups=None), 403, "no groups"),
        (issuer.token(groups=["visitors"]), 403, "None of this token's groups"),
        (issuer.token(groups=None, _claim_names={"groups": "src1"}), 403, "too many groups"),
    ]
    shown = ""
    for token, status, words in cases:
        response = web.chat(key=token)
        assert (response.status_code, words in response.text) == (status, True), response.text
        shown += response.text
    assert refusal(web.chat()) == (401, "invalid_api_key")
    assert web.chat(key=(good := issuer.token())).is_success
    shown += caplog.text + repr(web.container.usage().recent())
    shown += "".join(
        web.get(path, headers=bearer("ops-secret")).text for path in ("/status.json", "/metrics")
    )
    assert not [token for token in (good, *(case[0] for case in cases)) if token[-40:] in shown]


@pytest.mark.parametrize(
    ("oidc", "claims", "team"),
    [
        ({}, {"groups": ["/ward-staff"], "aud": ["account", "modelreg"]}, "ward"),
        ({"groups-claim": "realm_access.roles"}, {"realm_access": {"roles": ["Lab Staff"]}}, "lab"),
        ({"groups-claim": "https://example.org/groups"}, {"https://example.org/groups": "Lab Staff"}, "lab"),
        ({"user-claim": "oid"}, {"oid": "kim", "sub": "x", "groups": ["Lab Staff", "ward-staff"]}, "ward"),
        ({"audience": ["api://a", "api://b"]}, {"aud": "api://b", "nbf": int(time.time()) + 5}, "ward"),
    ],
)
def test_claims_as_providers_shape_them_give_a_user_and_a_team(signed, issuer, oidc, claims, team):
    web, token = signed(oidc), issuer.token(**claims)
    assert web.chat(headers={"x-api-key": token}, user="someone else").is_success
    (record,) = web.container.usage().recent()
    assert (record.user_id, record.team) == ("kim", team)


def test_a_person_sees_only_their_own_calls(signed, issuer):
    web = signed(**keys(app={"team": "ward"}))
    kim, lee = issuer.token(), issuer.token(sub="lee")
    for key, request_id in (kim, "kims"), (lee, "lees"), ("app-secret", "claimed"):
        web.chat(key=key, user="kim", headers={"x-request-id": request_id})
    assert [call["request_id"] for call in own_report(web, kim)["calls"]] == ["kims"]
    assert web.get("/status.json?request=lees", headers=bearer(kim)).json()["request"]["calls"] == []
    assert refusal(web.get("/metrics", headers=bearer(kim))) == (403, "role_not_allowed")


def test_people_and_keys_share_their_teams_budget(gateway, serve, issuer):
    upstream = serve().always(faults.answer(usage=(10, 1000)))
    teams = TEAMS | {"ward": TEAMS["ward"] | {"daily-usd": 2}}
    callers = keys(app={"team": "ward"}) | {"oidc": issuer.settings, "teams": teams}
    web = gateway(chain(upstream, models={"a": PAID}, gateway=callers))
    secrets = (issuer.token(), "app-secret", issuer.token(sub="lee"), issuer.token(groups="Lab Staff"))
    assert [web.chat(key=key, max_tokens=1000).status_code for key in secrets] == [200, 200, 429, 200]


def test_a_remembered_token_still_expires(signed, issuer, clock):
    web, token = signed(), issuer.token(exp=time.time() + 30)
    assert web.chat(key=token).is_success
    clock.advance(31)
    assert refusal(web.chat(key=token)) == (401, "expired_token")


def test_signing_keys_rotate_and_unknown_ones_do_not_flood_the_issuer(signed, issuer, clock):
    web, old = signed(), issuer.token()
    started = clock.monotonic()
    assert web.chat(key=old).is_success
    assert {web.chat(key=issuer.token("ec", kid=str(n))).status_code for n in range(30)} == {401}
    assert issuer.fetches <= 1 + (clock.monotonic() - started) // 3

    issuer.key_names = ["first", "ec"]
    clock.advance(3)
    assert web.chat(key=issuer.token("ec")).is_success and web.chat(key=old).is_success
    issuer.key_names = ["ec"]
    clock.advance(60)
    until(lambda: web.chat(key=old).status_code == 401)


def test_known_keys_outlast_an_outage_of_the_issuer(signed, issuer, clock, caplog):
    web, issuer.is_down = signed(), True
    assert refusal(web.chat(key=issuer.token())) == (503, "issuer_unavailable")
    issuer.is_down = False
    clock.advance(3)
    assert web.chat(key=issuer.token()).is_success
    issuer.is_down = True
    clock.advance(300)
    assert web.chat(key=issuer.token("second")).status_code == 401
    assert caplog.text.count("Cannot get the signing keys") == 2
    assert web.chat(key=issuer.token(sub="lee")).is_success


@pytest.mark.parametrize("field", ["issuer", "jwks_uri"])
def test_a_discovery_document_that_points_elsewhere_is_not_followed(signed, issuer, caplog, field):
    issuer.discovery = {field: issuer.url.replace("http:", "ftp:")}
    assert refusal(signed().chat(key=issuer.token())) == (503, "issuer_unavailable")
    assert ("calls itself" if field == "issuer" else "is not HTTPS") in caplog.text


def test_an_issuer_on_plain_http_elsewhere_is_refused():
    settings = {"gateway": {"oidc": {"issuer": "http://id.example.org", "audience": "modelreg"}}}
    with pytest.raises(ConfigError, match="https://"):
        create_container(settings=settings).registry()


@pytest.mark.parametrize("mistake", [{}, {"retries": "many"}, {"application-name": "other"}], ids=str)
def test_a_group_that_is_taken_from_its_team_is_refused(gateway, serve, issuer, tmp_path, clock, mistake):
    settings, file = chain(serve()), tmp_path / "live.yml"
    web = gateway(file=write_config(file, settings | {"gateway": {"oidc": issuer.settings, "teams": TEAMS}}))
    tokens = issuer.token(), issuer.token(groups="Lab Staff")
    assert all(web.chat(key=token).is_success for token in tokens)
    edit = {"oidc": issuer.settings, "teams": TEAMS | {"ward": {"groups": ["nurses"]}}}
    write_config(file, settings | {"gateway": edit} | mistake)
    clock.advance(2)
    assert [web.chat(key=token).status_code for token in tokens] == [403, 200]


def test_a_conversations_summary_outlasts_the_token_that_asked_for_it(signed, issuer):
    web = signed()

    def send(item, **claims):
        body = {"model": "layer1", "input": [item]}
        return web.post("/v1/responses", json=body, headers=bearer(issuer.token(**claims)))

    (summary,) = send({"type": "compaction_trigger"}).json()["output"]
    assert [send(summary, sub=user, jti="renewed").status_code for user in ("kim", "lee")] == [200, 400]


def test_sign_in_works_while_all_of_the_loops_threads_are_taken(signed, issuer, host):
    web, done = signed(), Event()
    assert refusal(web.chat())[0] == 401
    for _ in range(32):
        host.loop.call_soon_threadsafe(host.loop.run_in_executor, None, done.wait)
    try:
        assert web.get("/v1/models", headers=bearer(issuer.token())).is_success
    finally:
        done.set()
