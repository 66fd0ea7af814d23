from unittest.mock import Mock

from tests.fleet import chain


def test_named_tiers_are_model_names_that_keys_can_be_limited_to(gateway, serve):
    keys = {"ward": {"key": "ward-key", "layers": ["vision"]}}
    tiers = {"vision": {"model": "b", "aliases": ["gpt-4o"]}}
    web = gateway({**chain(serve(), serve()), "layer1": "a", "tiers": tiers, "gateway": {"keys": keys}})
    strategy = Mock(wraps=web.container.selection_strategy())
    web.container.selection_strategy.override(strategy)
    headers = {"authorization": "Bearer ward-key"}

    def ask(model):
        body = {"model": model, "messages": [{"role": "user", "content": "hi"}]}
        return web.post("/v1/chat/completions", json=body, headers=headers)

    assert {ask(name).headers["x-modelreg-source"] for name in ("vision", "gpt-4o", "auto")} == {
        "tier:vision"
    }
    assert (ask("layer1").status_code, ask("a").status_code, strategy.select_model.call_count) == (
        403,
        403,
        3,
    )
    listed = [each["id"] for each in web.get("/v1/models", headers=headers).json()["data"]]
    assert listed == ["vision", "gpt-4o", "auto", "b"]


def test_a_wildcard_serves_the_plain_names_under_it_to_keys_with_no_list(gateway, serve):
    upstream, keys = serve(), {"any": {"key": "any-key"}, "ward": {"key": "ward-key", "layers": [1]}}
    web = gateway({**chain(upstream, serve()), "gateway": {"keys": keys, "wildcards": ["on-a/qwen*"]}})

    def ask(model, key="any-key"):
        body = {"model": model, "messages": [{"role": "user", "content": "hi"}]}
        return web.post("/v1/chat/completions", json=body, headers={"x-api-key": key}).status_code

    assert (ask("on-a/qwen3:8b"), ask("on-a/qwen3:8b", "ward-key")) == (200, 403)
    assert {ask(name) for name in ("on-a/phi3", "on-b/qwen3", "on-a/qwen/../x", "on-a/qwen?a")} == {404}
    assert [request.body["model"] for request in upstream.requests] == ["qwen3:8b"]
