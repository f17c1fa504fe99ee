import logging

import pytest
import torch

from handlers.processing.output_parser import OutputParser
from tests.server.servers import http, parse_events, wait_until
from tests.tiny.common import make_image_part, make_user_message

SHORT_REQUEST = {"inputs": "Hello", "max_new_tokens": 3}
ROUTES = ["/", "/generate", "/generate_stream", "/v1/chat/completions"]
INVALID_BODIES = [
    b"",
    b"secret",
    b'{"inputs": "secret',
    b'"secret"',
    b'["secret"]',
    b"null",
    b"{}",
    b"[" * 100_000,
    b'{"inputs": "\xff secret"}',
    b'{"inputs": "\\ud83d secret"}',
    b'{"inputs": "secret", "temperature": NaN}',
    b'{"inputs": "secret", "seed": ' + b"9" * 5000 + b"}",
    b'{"inputs": "secret", "parameters": "secret"}',
    b'{"messages": "secret", "stream_options": 1}',
    b'{"messages": [{"role": "user", "content": [{"type": "image", "image": "/etc/secret"}]}]}',
    b"\x89PNG\r\n\x1a\n secret",
]


@pytest.mark.parametrize("path", ROUTES)
@pytest.mark.parametrize("headers", [{}, {"Content-Type": "application/json"}])
def test_invalid_body_is_rejected_without_echo(url, path, headers, caplog):
    caplog.set_level(logging.INFO, "handlers")
    for body in INVALID_BODIES:
        response = http.post(url + path, content=body, headers=headers)
        if path.startswith("/v1"):
            assert response.status_code == 400, body[:80]
            assert response.json()["error"]["type"] == "invalid_request_error"
        else:
            assert response.status_code == 422, body[:80]
            assert response.json()["error_type"] == "validation"
        assert "secret" not in response.text + caplog.text


@pytest.mark.parametrize(
    ("overrides", "field"),
    [
        ({"inputs": ["a", "b"]}, "stream"),
        ({"n": 2, "do_sample": True}, "stream"),
        ({"inputs": "word " * 5000}, "inputs"),
        ({"grammar": {"type": "regex", "value": "("}}, "grammar"),
    ],
)
def test_stream_is_validated_before_headers_are_sent(url, overrides, field):
    for path in ("/", "/generate_stream"):
        response = http.post(url + path, json=SHORT_REQUEST | {"stream": True} | overrides)
        assert response.status_code == 422
        assert response.json()["error"].startswith(field)


@pytest.mark.parametrize(
    ("overrides", "field"),
    [
        ({"temperature": "secret"}, "temperature"),
        ({"inputs": [{"role": "secret"}]}, "inputs[0].role"),
        ({"inputs": [{"role": "user", "content": "Hi", "secret": 1}]}, "inputs[0]"),
        ({"grammar": {"type": "regex", "value": "a", "secret": 1}}, "grammar"),
        ({"parameters": {"secret": 1}}, "parameters"),
        ({"logit_bias": {"secret": 1}}, "logit_bias"),
    ],
)
def test_rejection_logs_request_id_and_field(url, caplog, overrides, field):
    caplog.set_level(logging.INFO, "handlers")
    request_id = http.post(url, json=SHORT_REQUEST | overrides).headers["x-request-id"]
    assert f"error=validation field={field} request_id={request_id}" in caplog.text
    assert "secret" not in caplog.text


def test_every_response_has_a_unique_request_id(url):
    headers = {"X-Request-Id": "secret"}
    responses = [http.post(url + path, json=SHORT_REQUEST, headers=headers) for path in ROUTES]
    responses += [http.get(url + path) for path in ("/health", "/health", "/missing", "/generate")]
    request_ids = {response.headers["x-request-id"] for response in responses}
    assert len(request_ids - {"secret"}) == len(responses)


def test_multipart_form_is_rejected(url):
    assert "forms are not supported" in http.post(url, files={"image": b"x"}).json()["error"]


def test_unknown_route_and_wrong_method_are_rejected(url):
    not_found = http.post(f"{url}/v1/embeddings", json={})
    assert not_found.status_code == 404
    assert "/v1/chat/completions" in not_found.json()["error"]["message"]
    not_allowed = http.get(f"{url}/generate")
    assert (not_allowed.status_code, not_allowed.headers["allow"]) == (405, "POST")


@pytest.mark.parametrize("path", ["/generate", "/generate_stream"])
def test_encoder_out_of_memory_fails_only_that_request(url, handler, monkeypatch, path):
    def encode_image(inputs):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(handler, "encode_image", encode_image)
    response = http.post(
        url + path, json={"inputs": [make_user_message(make_image_part(seed=404))]}
    )
    assert (response.status_code, response.json()["error_type"]) == (424, "generation")
    assert http.post(url, json=SHORT_REQUEST).json() == handler(SHORT_REQUEST)


def test_mid_stream_error_is_the_final_event(url, handler, step_permits, monkeypatch):
    body = {"inputs": "Hi", "min_new_tokens": 50}
    execute_model = handler.engine.model_runner.execute_model
    factors = iter([1.0])
    monkeypatch.setattr(
        handler.engine.model_runner,
        "execute_model",
        lambda chunks: execute_model(chunks) * next(factors, torch.nan),
    )
    step_permits.release()
    with http.stream("POST", f"{url}/generate_stream", json=body) as response:
        step_permits.release(10)
        response.read()
    first, last = parse_events(response)
    assert first["index"] == 1
    assert last["error_type"] == "generation"


def test_internal_error_logs_location_without_request_data(url, handler, monkeypatch, caplog):
    class FailingParser(OutputParser):
        def parse_delta(self, text, *, final):
            raise KeyError("secret")

    monkeypatch.setattr(handler, "create_output_parser", lambda *_: FailingParser())
    response = http.post(url, json={"inputs": [make_user_message("Hello")], "max_new_tokens": 2})
    assert response.status_code == 500
    wait_until(lambda: "Unexpected KeyError" in caplog.text)
    assert "handlers.processing.output_collector:" in caplog.text
    assert "secret" not in response.text + caplog.text
