import logging
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from registry import ConfigError, ExecutionContext, ModelSelectionError, create_container
from registry.testing import faults
from tests.fleet import dead


@pytest.fixture
def file(tmp_path):
    return tmp_path / "application.yml"


def text(server, model):
    return f"layer1: r/{model}\nruntimes:\n  r:\n    provider: vllm\n    base-url: {server.url}\n"


def answering(client, clock):
    clock.advance(2)
    return client.chat("hi", ExecutionContext(tier=1)).model_id


@pytest.mark.parametrize("how", ["write", "rename", "symlink"])
def test_a_held_client_sees_an_edit_within_two_seconds(connect, serve, clock, file, tmp_path, how):
    server, first, second = serve(), tmp_path / "1.yml", tmp_path / "2.yml"
    first.write_text(text(server, "old"))
    file.symlink_to(first)
    client = connect(file=file)
    assert answering(client, clock) == "r/old"
    (first if how == "write" else second).write_text(text(server, "new"))
    if how == "symlink":
        (second := tmp_path / "link").symlink_to(tmp_path / "2.yml")
    if how != "write":
        second.replace(file)
    assert answering(client, clock) == "r/new"


@pytest.mark.parametrize("bad", ["", "# nothing\n", "layer1: {model", "layr1: x", "retries: 1\n", None])
def test_a_bad_edit_keeps_the_last_good_and_is_logged_once(connect, serve, clock, file, caplog, bad):
    server = serve()
    file.write_text(text(server, "old"))
    client = connect(file=file)
    assert answering(client, clock) == "r/old"
    file.unlink() if bad is None else file.write_text(bad)
    assert [answering(client, clock) for _ in range(3)] == ["r/old"] * 3
    assert [each.levelno for each in caplog.records] == [logging.ERROR]
    with pytest.raises(ConfigError):
        client.container.registry().refresh_models()
    file.write_text(text(server, "new"))
    assert answering(client, clock) == "r/new"
    assert client.container.registry().reload_error is None


def test_a_file_that_is_still_being_written_is_not_read(connect, serve, clock, file):
    server = serve()
    file.write_text(text(server, "old"))
    client = connect(file=file)
    assert answering(client, clock) == "r/old"
    file.write_text(text(server, "half"))
    os.utime(file, (clock.now() + 2, clock.now() + 2))
    assert answering(client, clock) == "r/old"


def test_an_emptied_profile_does_not_lift_its_guard(connect, serve, clock, file, tmp_path):
    file.write_text(text(server := serve(), "m") + "    local: false\n")
    (profile := tmp_path / "application-ward.yml").write_text("local-only: true")
    client = connect(file=file, profiles="ward")
    client.container.registry()
    profile.write_text("")
    with pytest.raises(ModelSelectionError):
        answering(client, clock)
    assert not server.requests


def test_a_call_in_flight_finishes_on_its_own_configuration(connect, serve, clock, file):
    primary, backup = serve(), serve("old backup")
    runtimes = f"runtimes:\n  vllm:\n    base-url: {primary.url}\n  llamacpp:\n    base-url: {backup.url}"
    file.write_text(f"layer1: {{model: vllm/a, backup: llamacpp/b}}\n{runtimes}")
    client = connect(file=file)

    def edit_then_fail(_):
        file.write_text(text(dead(serve()), "new"))
        client.container.registry().refresh_models()
        return faults.error()

    primary.always(edit_then_fail)
    assert client.chat("hi").text == "old backup"


def test_no_call_sees_half_of_each_configuration(serve, file):
    servers = {"one": serve(), "two": serve()}
    file.write_text(text(servers["one"], "one"))
    container = create_container(file, settings={"state": "memory"})
    with container.client() as client, ThreadPoolExecutor(4) as threads:
        calls = [threads.submit(client.chat, "hi") for _ in range(300)]
        while not calls[-1].done():
            for name, server in servers.items():
                file.write_text(text(server, name))
                container.registry().refresh_models()
    assert all(len(call.result().attempts) == 1 for call in calls)
    for name, server in servers.items():
        assert {request.body["model"] for request in server.requests} <= {name}


def test_the_store_cannot_change_under_a_running_process(serve, file):
    file.write_text(text(serve(), "m"))
    registry = create_container(file).registry()
    file.write_text(file.read_text() + "state: other.db")
    with pytest.raises(ConfigError, match="`state` needs a restart"):
        registry.refresh_models()
