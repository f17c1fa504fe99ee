import gc
import logging
import re
import threading
import weakref
from contextlib import ExitStack

import pytest

from tests.server.servers import get_metric, http, send_raw_request, wait_until

SHORT_REQUEST = {"inputs": "Hello", "max_new_tokens": 3, "min_new_tokens": 3}
LONG_REQUEST = {"inputs": "Count", "min_new_tokens": 3000}


def count_disconnects(caplog):
    return caplog.text.count("error=hung_up")


@pytest.fixture(autouse=True)
def wait_for_idle_engine(handler, caplog):
    wait_until(lambda: handler.engine.get_stats().num_used_blocks == 0)
    caplog.set_level(logging.INFO, "handlers")


def test_concurrency_limit_returns_429_and_health_stays_ok(start_server, step_permits, caplog):
    url = start_server(max_concurrent_requests=2)
    with ExitStack() as connections:
        for num_requests in (1, 2):
            connections.enter_context(send_raw_request(url, "/", LONG_REQUEST))
            wait_until(lambda: get_metric(url, "inf_batch_current_size") == 1)
            wait_until(
                lambda num_requests=num_requests: (
                    get_metric(url, "inf_queue_size") == num_requests - 1
                )
            )
        rejected = http.post(url, json=SHORT_REQUEST)
        assert (rejected.status_code, rejected.headers["retry-after"]) == (429, "1")
        assert rejected.json()["error_type"] == "overloaded"
        assert http.get(f"{url}/health").status_code == 200
    wait_until(lambda: count_disconnects(caplog) == 2)
    step_permits.release(100)
    assert http.post(url, json=SHORT_REQUEST).status_code == 200


@pytest.mark.parametrize("path", ["/generate", "/generate_stream"])
def test_disconnect_aborts_generation_within_one_step(url, handler, step_permits, caplog, path):
    get_stats = handler.engine.get_stats
    initial_steps = get_stats().num_steps
    with send_raw_request(url, path, LONG_REQUEST):
        step_permits.release(3)
        wait_until(lambda: get_stats().num_steps == initial_steps + 3)
    wait_until(lambda: count_disconnects(caplog) == 1)
    step_permits.release(100)
    wait_until(lambda: get_stats().num_running == get_stats().num_used_blocks == 0)
    assert get_stats().num_steps <= initial_steps + 4


def test_slow_preprocessing_blocks_no_other_request_and_aborts_on_disconnect(
    url, handler, monkeypatch, caplog
):
    arrived, fetched, submit_request = threading.Event(), threading.Event(), handler.submit_request

    def submit_slowly(request, *args, **kwargs):
        if request.conversations == ("Count",):
            arrived.set()
            fetched.wait(60)
        return submit_request(request, *args, **kwargs)

    monkeypatch.setattr(handler, "submit_request", submit_slowly)
    with send_raw_request(url, "/", LONG_REQUEST):
        assert arrived.wait(60)
    assert http.post(url, json=SHORT_REQUEST).status_code == 200
    assert get_metric(url, "inf_queue_size") == 1
    initial_steps = handler.engine.get_stats().num_steps
    fetched.set()
    wait_until(lambda: count_disconnects(caplog) == 1)
    wait_until(
        lambda: get_metric(url, "inf_queue_size") + get_metric(url, "inf_batch_current_size") == 0
    )
    assert handler.engine.get_stats().num_steps < initial_steps + 100


@pytest.mark.parametrize(
    ("headers", "partial_body"),
    [("Content-Length: 1001", b""), ("Transfer-Encoding: chunked", b"3e9\r\n" + b" " * 1001)],
)
def test_oversized_body_is_rejected_before_it_is_complete(start_server, headers, partial_body):
    url = start_server(max_body_bytes=1000)
    with send_raw_request(url, "/", partial_body, headers=headers) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"
    assert "max_body_bytes" in http.post(url, content=b" " * 1001).json()["error"]
    assert http.post(url, content=b'{"inputs": "a", "max_tokens": 1}'.ljust(1000)).is_success


@pytest.mark.parametrize("path", ["/generate", "/generate_stream"])
def test_request_is_freed_without_garbage_collection(url, handler, monkeypatch, caplog, path):
    parse_request, request_refs = handler.parse_request, []

    def parse_and_track(body):
        request_refs.append(weakref.ref(request := parse_request(body)))
        return request

    monkeypatch.setattr(handler, "parse_request", parse_and_track)
    gc.disable()
    try:
        assert http.post(url + path, json=SHORT_REQUEST).is_success
        assert http.post(url + path, json={"inputs": "word " * 5000}).is_client_error
        with send_raw_request(url, path, LONG_REQUEST):
            wait_until(lambda: handler.engine.get_stats().num_running)
        wait_until(lambda: [request() for request in request_refs] == [None] * 3, timeout_s=20)
    finally:
        gc.enable()


def test_api_key_protects_all_routes_except_health_and_playground(start_server):
    url = start_server(api_key="sesame")
    for path in ("/", "/health", "/playground"):
        assert http.get(url + path).status_code == 200
    for path in ("/metrics", "/v1/models", "/missing"):
        assert http.get(url + path).status_code == 401
    for path in ("/", "/predict", "/generate", "/generate_stream", "/v1/chat/completions"):
        assert http.post(url + path, json=SHORT_REQUEST).status_code == 401
    for headers, status in [
        ({"Authorization": "bearer sesame"}, 200),
        ({"Authorization": "Bearer hf_platform", "X-API-Key": "sesame"}, 200),
        ({"Authorization": "Basic sesame"}, 401),
        ({"X-API-Key": "sesam"}, 401),
        ({"X-API-Key": "sésame".encode()}, 401),
    ]:
        assert http.post(url, json=SHORT_REQUEST, headers=headers).status_code == status


def test_metrics_and_log_report_token_counts(start_server, caplog):
    url = start_server()
    body = SHORT_REQUEST | {"inputs": "Metrics and secret words. " * 5, "details": True}
    details = http.post(f"{url}/generate", json=body).json()["details"]
    assert http.post(f"{url}/generate_stream", json=body).is_success
    wait_until(lambda: get_metric(url, "handlers_time_to_first_token_seconds_count") == 2)
    assert get_metric(url, "handlers_prompt_tokens_total") == 2 * details["prompt_tokens"]
    assert get_metric(url, "handlers_generated_tokens_total") == 6
    assert 0 < get_metric(url, "handlers_cached_tokens_total") <= details["prompt_tokens"]
    assert get_metric(url, "handlers_kv_used_blocks") == 0 < get_metric(url, "handlers_kv_blocks")
    assert 'handlers_engine_info{decoder="packed",path="' in http.get(f"{url}/metrics").text
    lines = [record.message for record in caplog.records if record.name.startswith("handlers")]
    assert len(lines) == 2
    assert all(
        re.fullmatch(r"/generate\w* 200( \w+=\d+){7} request_id=\w+", line) for line in lines
    )
