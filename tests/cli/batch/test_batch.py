import json
import socket
import threading
import time
from pathlib import Path

import httpx
import pytest

from tests.cli.batch.helpers import encode_requests, read_records, read_texts

EXAMPLE_PATH = Path(__file__).parents[3] / "examples" / "requests.jsonl"
REQUEST_LINES = [
    json.dumps({"inputs": text}, ensure_ascii=False) for text in ("one", "twö\u2028", "three")
]
REQUEST_DATA = "\n".join(REQUEST_LINES).encode()


def test_local_batch_matches_individual_requests(
    run_batch, output_path, tiny_checkpoint, tiny_handler
):
    result = run_batch(tiny_checkpoint("text")[0], data=EXAMPLE_PATH.read_bytes())

    assert result.exit_code == 0, result.output
    bodies = [json.loads(line) for line in EXAMPLE_PATH.read_bytes().splitlines()]
    assert [record["id"] for record in read_records(output_path)] == [
        body.pop("id") for body in bodies
    ]
    assert read_texts(output_path) == [
        tiny_handler("text")(body)[0]["generated_text"] for body in bodies
    ]


def test_invalid_lines_are_recorded_and_other_lines_succeed(
    run_batch, output_path, tiny_checkpoint
):
    valid_line = b'{"inputs": "Hi", "stream": true, "max_new_tokens": 2, "id": "\\ud83d"}'
    invalid_lines = [b'{"inputs": ', b"[1]", b'{"inputs": "caf\xe9"}', b'{"inputs": "", "id": 7}']

    for _ in range(2):  # The second run counts the existing records.
        result = run_batch(
            tiny_checkpoint("text")[0], data=b"\n".join([b"", *invalid_lines, valid_line])
        )
        assert result.exit_code == 3 and "1 succeeded and 4 failed" in result.stderr

    *errors, last = read_records(output_path)
    assert [error["line"] for error in errors] == [2, 3, 4, 5]
    for error, cause in zip(errors, ["JSON", "one object", "UTF-8", "inputs"], strict=True):
        assert cause in error["error"]
    assert errors[-1]["id"] == 7
    assert last["id"] == "\ud83d" and "generated_text" in last["reply"][0]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + "\r\n".join(REQUEST_LINES) + "\r\n",
        "\n" + " \n\t\n".join(REQUEST_LINES),
        "\r".join(REQUEST_LINES),
        "".join(f"\ufeff{line}\n" for line in REQUEST_LINES),
    ],
)
def test_bom_newline_style_and_blank_lines_do_not_change_output(
    run_batch, endpoint, output_path, text
):
    run_batch(endpoint.url, data=REQUEST_DATA)
    assert read_texts(output_path) == ["one", "twö\u2028", "three"]
    expected_output = output_path.read_bytes()
    assert run_batch(endpoint.url, "--restart", data=text.encode()).exit_code == 0
    assert output_path.read_bytes() == expected_output and len(endpoint.processed_inputs) == 6


def test_slow_request_does_not_block_or_reorder_other_requests(
    run_batch, start_server, output_path
):
    last_request_received = threading.Event()

    def handle_request(method, path, headers, body):
        if method == "GET":
            return 404, {}
        text = json.loads(body)["inputs"]
        if text == "29":
            last_request_received.set()
        return 200, [
            {"generated_text": text if text != "0" or last_request_received.wait(20) else "late"}
        ]

    data = encode_requests(map(str, range(30)))
    run_batch(start_server(handle_request), "--concurrency", 2, data=data)
    assert read_texts(output_path) == [str(number) for number in range(30)]


@pytest.mark.parametrize(
    "data",
    [b"\n", json.dumps([{"inputs": "a"}], indent=2).encode(), REQUEST_LINES[0].encode("utf-16")],
)
def test_non_jsonl_input_reports_expected_format(run_batch, endpoint, data):
    result = run_batch(endpoint.url, data=data)
    assert result.exit_code != 0 and "one object per line" in result.stderr


def test_retryable_statuses_are_retried(run_batch, endpoint, output_path):
    endpoint.statuses = [503, 503, 502, 429, 200, 422, 429]
    assert run_batch(endpoint.url, "--concurrency", 1).exit_code == 3
    assert [record.get("error") for record in read_records(output_path)] == [
        None,
        "status 422",
        None,
    ]


@pytest.mark.parametrize(("status", "message"), [(401, "HF_TOKEN"), (503, "unavailable for 0 s")])
def test_fatal_endpoint_error_aborts_without_recording_failures(
    run_batch, endpoint, output_path, status, message
):
    endpoint.statuses = [200, status, status]
    result = run_batch(endpoint.url, "--concurrency", 1, "--wait", 0)
    assert result.exit_code == 1 and message in result.stderr
    assert read_texts(output_path) == ["a"]
    endpoint.statuses = []
    assert run_batch(endpoint.url).exit_code == 0 and len(read_texts(output_path)) == 3


def test_hub_token_is_sent_only_to_platform_domain(run_batch, endpoint, monkeypatch):
    from handlers.cli.remote import build_auth_headers

    monkeypatch.setenv("HF_TOKEN", "hf_notARealToken")
    monkeypatch.setenv("HANDLERS_API_KEY", "sesame")
    run_batch(endpoint.url)
    assert endpoint.headers["X-API-Key"] == "sesame" and "Authorization" not in endpoint.headers

    def get_authorization(url):  # Sends no request.
        return build_auth_headers(httpx.URL(url)).get("Authorization")

    assert (
        get_authorization("https://a.aws.endpoints.huggingface.cloud") == "Bearer hf_notARealToken"
    )
    assert get_authorization("http://a.aws.endpoints.huggingface.cloud") is None
    assert get_authorization("https://a.endpoints.huggingface.cloud.example") is None


def test_response_to_another_request_restarts_the_timeout(run_batch, start_server, output_path):
    last_request_received = threading.Event()

    def handle_request(method, path, headers, body):
        if method == "GET":
            return 404, {}
        text = json.loads(body)["inputs"]
        if text == "0" and not last_request_received.is_set():
            return 429, {"error": "overloaded"}
        if text == "25":
            last_request_received.set()
        time.sleep(0.1)  # Request 0 is rejected for at least 2.4 s, which exceeds --wait.
        return 200, [{"generated_text": text}]

    data = encode_requests(map(str, range(26)))
    result = run_batch(start_server(handle_request), "--concurrency", 2, "--wait", 2, data=data)
    assert result.exit_code == 0 and len(read_texts(output_path)) == 26
    assert result.stderr.count("Waiting for the endpoint: 429") == 1


def test_connection_error_is_retried_until_the_timeout(run_batch):
    with socket.socket() as bound_socket:  # It does not listen, so connections are refused.
        bound_socket.bind(("127.0.0.1", 0))
        result = run_batch(f"http://127.0.0.1:{bound_socket.getsockname()[1]}", "--wait", 0.5)
    assert result.exit_code == 1 and "unavailable for 0.5 s: ConnectError" in result.stderr


def test_gateway_timeout_is_retried_within_the_run(run_batch, endpoint, output_path):
    endpoint.statuses = [504, 408]
    assert run_batch(endpoint.url, "--concurrency", 1).exit_code == 0
    assert read_texts(output_path) == list("abc")


@pytest.mark.parametrize(
    "name", ["responses.jsonl", "responses.jsonl.journal", ".responses.jsonl.lock"]
)
@pytest.mark.parametrize("create_alias", [Path.symlink_to, Path.hardlink_to])
def test_input_is_never_overwritten(run_batch, endpoint, input_path, name, create_alias):
    create_alias(input_path.with_name(name), input_path)
    result = run_batch(endpoint.url, "--restart")
    assert result.exit_code == 1 and "is the input file" in result.stderr
    assert input_path.read_bytes() == encode_requests("abc")


def test_unexpected_exception_fails_only_its_request(run_batch, endpoint, output_path, monkeypatch):
    def send_request(self, body):
        return [{"generated_text": {"a": "a", "c": "c"}[body["inputs"]]}]

    monkeypatch.setattr("handlers.cli.remote.RemoteHandler.__call__", send_request)
    result = run_batch(endpoint.url)
    assert result.exit_code == 3 and "Line 2: internal error (KeyError)" in result.stderr
    assert read_texts(output_path) == ["a", None, "c"]
