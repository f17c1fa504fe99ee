"""Path and method matching, standalone and as middleware around a host's app."""

import asyncio

import pytest
from starlette.responses import PlainTextResponse

from handlers.server.app import App
from tests.server.servers import get_metric, http


def make_scope(path, method="GET"):
    return {"type": "http", "method": method, "path": path, "headers": [], "query_string": b""}


def call_app(app, scope):
    messages = []

    async def send(message):
        messages.append(message)

    asyncio.run(app(scope, None, send))
    return messages


@pytest.mark.parametrize(
    ("method", "path", "allowed"),
    [
        ("PUT", "/", "GET, POST"),
        ("POST", "/health", "GET"),
        ("OPTIONS", "/generate/", "POST"),
        ("GET", "/v1/chat/completions", "POST"),
        ("POST", "/v1/models", "GET"),
    ],
)
def test_wrong_method_returns_405_in_the_protocol_of_the_path(url, method, path, allowed):
    response = http.request(method, url + path)
    assert (response.status_code, response.headers["allow"]) == (405, allowed)
    body = response.json()
    error_type = body["error"]["code"] if path.startswith("/v1/") else body["error_type"]
    assert error_type == "method_not_allowed"


@pytest.mark.parametrize("path", ["/", "/health/", "/playground//", "/v1/models/"])
def test_pages_accept_head_and_trailing_slashes_without_redirect(url, path):
    assert http.get(url + path).status_code == http.head(url + path).status_code == 200


def test_unknown_paths_share_one_metric_label(start_server):
    url = start_server()
    assert http.get(f"{url}/missing").json()["error_type"] == "not_found"
    assert http.get(f"{url}/v1/missing/path").json()["error"]["code"] == "not_found"
    name = 'handlers_requests_total{error="not_found",route="other",status="404"}'
    assert get_metric(url, name) == 2


def test_api_key_is_checked_before_method_and_path(start_server):
    url = start_server(api_key="sesame")
    for path in ("/", "/health", "/generate", "/missing", "/v1/missing"):
        assert http.put(url + path).status_code == 401


@pytest.mark.parametrize("path", ["/host-route/", "/v1/embeddings"])
def test_unknown_path_reaches_host_with_unmodified_scope(handler, path):
    host_scopes = []

    async def host_app(scope, receive, send):
        host_scopes.append(scope)
        await PlainTextResponse("the host")(scope, receive, send)

    app = App(host_app, handler)
    assert call_app(app, make_scope(path))[-1]["body"] == b"the host"
    assert call_app(app, make_scope("/generate"))[0]["status"] == 405
    assert host_scopes == [make_scope(path)]


def test_host_exception_propagates(handler):
    async def host_app(scope, receive, send):
        raise KeyError("raised by the host")

    with pytest.raises(KeyError, match="raised by the host"):
        call_app(App(host_app, handler), make_scope("/host-route"))
