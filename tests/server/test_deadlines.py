import asyncio
import gc
import json
import logging
import signal
import threading
import time
from contextlib import ExitStack

import pytest

from handlers.server import create_app, transfer
from handlers.server.transfer import MIN_BYTES_PER_S, TransferDeadline
from tests.server.servers import http, run_in_host, send_raw_request, wait_until

SHORT_REQUEST = {"inputs": "Hello", "max_new_tokens": 3}
LONG_REQUEST = {"inputs": "Count", "min_new_tokens": 3000}


async def call_app(handler, path, chunks, send, *, delay_s=0):
    """POST `chunks` through ASGI, waiting `delay_s` before each, and never disconnect."""
    pending = list(chunks)

    async def receive():
        await asyncio.sleep(delay_s) if pending else await asyncio.Future()
        return {"type": "http.request", "body": pending.pop(0), "more_body": bool(pending)}

    scope = {"type": "http", "method": "POST", "path": path, "headers": [], "query_string": b""}
    await create_app(handler)(scope, receive, send)


def get_settled_bytes(budget):
    """Return the reserved bytes, once the requests of earlier tests have released theirs."""
    previous_bytes = None
    while previous_bytes != budget.reserved_bytes:
        previous_bytes = budget.reserved_bytes
        gc.collect()
        time.sleep(0.2)
    return previous_bytes


@pytest.fixture
def update_settings(handler, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "handlers")
    return lambda **settings: monkeypatch.setattr(
        handler, "settings", handler.settings.model_copy(update=settings)
    )


def test_deadline_restores_time_up_to_its_timeout():
    deadline = TransferDeadline(10)
    deadline.record_transfer(2 * MIN_BYTES_PER_S, duration_s=6)
    assert deadline.remaining_s == 6
    deadline.record_transfer(1000 * MIN_BYTES_PER_S, duration_s=1)
    assert deadline.remaining_s == 10


def test_stalled_uploads_hold_no_admission_slot(start_server, handler):
    url, budget = start_server(max_concurrent_requests=2), handler.memory_budget
    initial_bytes = get_settled_bytes(budget)
    with ExitStack() as stack:
        for _ in range(256):
            stack.enter_context(send_raw_request(url, "/", b"{ ", headers="Content-Length: 9999"))
        wait_until(lambda: budget.reserved_bytes == initial_bytes + 2 * 256, timeout_s=20)
        assert http.post(url, json=SHORT_REQUEST).status_code == 200
    wait_until(lambda: budget.reserved_bytes == initial_bytes, timeout_s=20)


def test_stalled_upload_times_out_and_is_disconnected(start_server):
    url = start_server(upload_timeout_s=0.05)
    with send_raw_request(url, "/", b"{", headers="Content-Length: 10") as connection:
        response = connection.makefile("rb").read()
    assert response.startswith(b"HTTP/1.1 408")
    assert b"upload_timeout_s=0.05" in response


@pytest.mark.parametrize(("chunk_bytes", "expected_status"), [(1, 408), (MIN_BYTES_PER_S, 200)])
def test_long_upload_succeeds_only_above_minimum_rate(
    handler, update_settings, chunk_bytes, expected_status
):
    update_settings(upload_timeout_s=1)
    chunks, messages = [json.dumps(SHORT_REQUEST).encode()] + [b" " * chunk_bytes] * 30, []

    async def send(message):
        messages.append(message)

    asyncio.run(call_app(handler, "/", chunks, send, delay_s=0.05))
    assert messages[0]["status"] == expected_status


@pytest.mark.parametrize("delay_s", [0.04, 3600], ids=["slow", "stalled"])
@pytest.mark.parametrize("path", ["/generate", "/generate_stream"])
def test_unread_response_times_out(handler, update_settings, monkeypatch, caplog, path, delay_s):
    update_settings(response_timeout_s=0.1)
    monkeypatch.setattr(transfer, "MAX_WRITE_BYTES", 2)
    initial_bytes, messages = get_settled_bytes(handler.memory_budget), []

    async def send(message):
        messages.append(message)
        if "body" in message:
            await asyncio.sleep(delay_s)

    asyncio.run(call_app(handler, path, [json.dumps(SHORT_REQUEST).encode()], send))
    assert "error=timeout" in caplog.text
    assert [message.get("status") for message in messages if "body" not in message] == [200]
    assert messages[-1]["more_body"]
    assert handler.memory_budget.reserved_bytes == initial_bytes


@pytest.fixture
def blocked_worker(handler, monkeypatch):
    """Blocks `submit_request`. Yields the list of its scopes, and the event that resumes it."""
    scopes, resume, submit_request = [], threading.Event(), handler.submit_request

    def submit_after_resume(*args, scope, **kwargs):
        scope.reserve(1000, "inputs")
        scopes.append(scope)
        resume.wait(60)
        return submit_request(*args, scope=scope, **kwargs)

    monkeypatch.setattr(handler, "submit_request", submit_after_resume)
    yield scopes, resume
    resume.set()


def test_disconnect_cancels_scope_and_worker_keeps_its_memory(url, blocked_worker):
    scopes, resume = blocked_worker
    with send_raw_request(url, "/", LONG_REQUEST):
        wait_until(lambda: scopes)
    wait_until(lambda: scopes[0].is_cancelled, timeout_s=20)
    assert scopes[0].reserved_bytes >= 1000
    resume.set()
    wait_until(lambda: scopes[0].reserved_bytes == 0, timeout_s=20)


def test_scope_of_cancelled_task_closes_after_worker_returns(handler, blocked_worker):
    scopes, resume = blocked_worker

    async def start_request():  # on return, `asyncio.run` cancels the task
        task = asyncio.create_task(call_app(handler, "/", [b'{"inputs": "Hi"}'], None))
        await asyncio.to_thread(wait_until, lambda: scopes)
        return task

    assert asyncio.run(start_request()).cancelled()
    assert scopes[0].is_cancelled
    assert scopes[0].reserved_bytes >= 1000
    resume.set()
    wait_until(lambda: scopes[0].reserved_bytes == 0, timeout_s=20)


@pytest.mark.parametrize("host", ["standalone", "stub"])
def test_shutdown_deadline_fails_unfinished_requests(host, tiny_checkpoint, tmp_path):
    checkpoint = tiny_checkpoint("text")[0]
    with (
        run_in_host(host, checkpoint, tmp_path, HANDLERS_SHUTDOWN_TIMEOUT_S="3") as process,
        send_raw_request(process.url, "/", b"{", headers="Content-Length: 99") as stalled,
        send_raw_request(process.url, "/", b"{", headers="Content-Length: 32") as completed,
    ):
        assert process.is_healthy()
        process.popen.send_signal(signal.SIGTERM)
        completed.sendall(b'"inputs": "a", "max_tokens": 1}')
        assert completed.recv(12) == b"HTTP/1.1 200"
        assert stalled.recv(12) == b"HTTP/1.1 503"
        assert process.popen.wait(60) in (0, -signal.SIGTERM)
