"""Who may use the server, and what one client can learn of another."""

import json
import re

import llguidance
import pytest
from chatty import loaded
from served import CHAT, ENDLESS, KEY, OTHER_KEY, PAGE, ROUTES, body_for, fetch, metric, running

from cera_wgpu.server import create_app
from cera_wgpu.server.listening import bound, url

pytest_plugins = ["served"]

POSTED = [*ROUTES, "/v1/messages/count_tokens", "/v1/embeddings"]


def test_no_url_is_fetched(client):
    with bound("127.0.0.1", 0) as listener:
        form = {"type": "json_schema", "json_schema": {"schema": {"$ref": url(listener)}}}
        image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url(listener)}}]}]
        for fields in {"response_format": form}, {"messages": image}:
            assert fetch(client, "/v1/chat/completions", CHAT | fields).status == 400
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_the_key_the_host_and_the_origin(client):
    for route in "/v1/models", "/metrics", "/other":
        assert {fetch(client, route, Authorization=key).status for key in ("", "Bearer é", KEY)} == {401}
    assert fetch(client, "/metrics", Authorization="", X_Api_Key=KEY).status == 200
    hosts = {
        "localhost:1": 200,
        "[::1]:1": 200,
        "127.0.0.1": 200,
        "proxy.test:80": 200,
        "page.test": 403,
        "127.0.0.1.page.test": 403,
    }
    assert {host: fetch(client, "/health", Host=host).status for host in hosts} == hosts
    for origin in "http://page.test", "null", "http://localhost:3001":
        assert fetch(client, "/v1/completions", ENDLESS, Origin=origin).status == 403
    asked = {"Authorization": "", "Access_Control_Request_Method": "POST", "Origin": PAGE}
    for response in (
        fetch(client, "/v1/completions", method="OPTIONS", **asked),
        fetch(client, "/health", Origin=PAGE),
    ):
        assert (response.status, response.headers["access-control-allow-origin"]) == (200, PAGE)


@pytest.mark.parametrize("route", POSTED)
def test_every_route_is_guarded_and_fails_in_its_own_shape(client, route):
    for headers, status, words in [
        ({"Authorization": ""}, 401, "key"),
        ({"Host": "host.docker.internal"}, 403, "--allow-host"),
        ({"Origin": "http://page.test"}, 403, "--allow-origin"),
        ({"Content_Length": str(1 << 24)}, 413, "bytes at most"),
        ({}, 400, "not JSON"),
    ]:
        response = fetch(client, route, b"", **headers)
        error = json.loads(response.text)
        assert (response.status, words in error["error"]["message"]) == (status, True)
        assert (error.get("type") == "error") == ("messages" in route)


@pytest.mark.parametrize(
    ("keys", "host", "status"),
    [([], "localhost:1", 200), ([], "192.0.2.1", 200), ([], "page.test", 403), ([KEY], "page.test", 200)],
)
def test_a_page_of_the_servers_own_origin_gets_in_unless_its_name_could_be_rebound(keys, host, status):
    with running(create_app({"tiny": loaded()}, api_keys=keys, allow_hosts=["*"])) as (_, client):
        assert fetch(client, "/v1/models", Host=host, Origin=f"http://{host}").status == status


@pytest.mark.parametrize("route", ROUTES)
def test_cached_pages_are_shared_only_within_a_key_and_a_salt(client, route):
    def cached(key, **fields):
        before = metric(client, "cera_cached_tokens_total")
        body = body_for(route, f"{route:20} has the PIN 1234", **fields)
        text = fetch(client, route, body, Authorization=f"Bearer {key}").text
        count = int(re.search(r'"(?:cached_tokens|cache_read_input_tokens)":(\d+)', text)[1])
        assert metric(client, "cera_cached_tokens_total") - before == count
        return count

    for key, fields in (KEY, {}), (OTHER_KEY, {}), (KEY, {"cache_salt": ""}), (KEY, {"cache_salt": "1"}):
        if route != "/v1/completions":  # whose chats would find each other's first tokens
            fields = {"cache_salt": route + fields["cache_salt"]} if fields else {"cache_salt": f"{route}?"}
        assert (cached(key, **fields), cached(key, **fields) > 30) == (0, True)


def test_compiled_grammars_are_shared_only_within_a_key_and_a_salt(client, monkeypatch):
    compiled, real = [], llguidance.LLMatcher
    monkeypatch.setattr(llguidance, "LLMatcher", lambda *a, **k: compiled.append(1) or real(*a, **k))
    for count, (key, salt) in enumerate([(KEY, None), (OTHER_KEY, None), (KEY, "1")], 1):
        body = body_for("/v1/completions", regex="PIN 1234", cache_salt=salt)
        assert {
            fetch(client, "/v1/completions", body, Authorization=f"Bearer {key}").status for _ in "12"
        } == {200}
        assert len(compiled) == count


def test_two_applications_of_one_model_share_no_pages(client):
    body = body_for("/v1/completions", "a secret that is longer than a page")
    with running(create_app({"tiny": loaded()}, api_keys=[KEY])) as (_, other):
        for each in client, other:
            assert '"cached_tokens":0' in fetch(each, "/v1/completions", body).text


def test_metrics_count_every_status(client):
    statuses = "200", "400", "401", "403", "404", "405"
    before = [metric(client, "cera_requests_total", status=status) for status in statuses]
    fetch(client, "/v1/models")
    fetch(client, "/health")
    fetch(client, "/v1/completions", b"{}")
    fetch(client, "/v1/models", Authorization="")
    fetch(client, "/v1/models", Host="page.test")
    fetch(client, "/absent")
    fetch(client, "/v1/completions")
    after = [metric(client, "cera_requests_total", status=status) for status in statuses]
    assert after == [count + 1 for count in before]
