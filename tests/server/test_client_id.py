import pytest
from starlette.datastructures import Headers
from starlette.requests import Request

from handlers.server.admission import AdmissionController
from handlers.settings import Settings
from tests.server.servers import http

FIRST_TOKEN = {"Authorization": f"Bearer hf_{'a' * 34}"}
SECOND_TOKEN = {"Authorization": f"Bearer hf_{'b' * 34}"}
PLACEHOLDER_TOKEN = {"Authorization": "Bearer EMPTY"}
API_KEY = {"X-API-Key": "sesame"}


def get_client_id(peer, headers, port=1, **settings):
    request = Request({"type": "http", "client": (peer, port), "headers": Headers(headers).raw})
    return AdmissionController(Settings(**settings)).get_client_id(request)


def test_same_client_has_same_id():
    assert get_client_id("a", {}, port=1) == get_client_id("a", {}, port=2)
    assert get_client_id("a", FIRST_TOKEN) == get_client_id("b", FIRST_TOKEN)
    assert len({get_client_id(peer, API_KEY, api_key="sesame") for peer in "ab"}) == 1


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (("a", {}), ("b", {})),
        (("a", FIRST_TOKEN), ("a", SECOND_TOKEN)),
        (("a", FIRST_TOKEN | API_KEY), ("a", SECOND_TOKEN | API_KEY)),
        (("a", PLACEHOLDER_TOKEN), ("b", PLACEHOLDER_TOKEN)),
        (("proxy", {"X-Forwarded-For": "a"}), ("proxy", {"X-Forwarded-For": "b"})),
        (("a", {}), ("b", {"X-Forwarded-For": "a"})),
        (("proxy", {"X-Forwarded-For": "a"}), ("b", {"X-Forwarded-For": "a"})),
        (("proxy", {"X-Forwarded-For": "a"}), ("proxy", {"X-Forwarded-For": "a, b"})),
        # A host's uvicorn may replace the peer with the header's first address.
        (("a", {"X-Forwarded-For": "a"}), ("a", {"X-Forwarded-For": "a, b"})),
    ],
)
def test_different_clients_have_different_ids(first, second):
    assert get_client_id(*first) != get_client_id(*second)


def test_prefix_cache_is_not_shared_between_clients(url):
    body = {"inputs": "A private prompt. " * 20, "max_new_tokens": 1, "details": True}
    cached_tokens = [
        http.post(f"{url}/generate", json=body, headers=headers).json()["details"]["cached_tokens"]
        for headers in (FIRST_TOKEN, SECOND_TOKEN, {}, FIRST_TOKEN)
    ]
    assert cached_tokens[:3] == [0, 0, 0]
    assert cached_tokens[3] > 0
