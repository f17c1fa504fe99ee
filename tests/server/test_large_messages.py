import json
import random
import tracemalloc

import pytest

from handlers.errors import RequestError
from handlers.request import json_parser, parse_json
from handlers.request_scope import RequestScope
from handlers.server import json_encoder, request_context
from handlers.settings import MIB, Settings
from tests.server.servers import http, parse_events, send_raw_request, wait_until

SETTINGS = Settings()
SHORT_REQUEST = {"inputs": "Hello", "max_new_tokens": 3}
STRING_FRAGMENTS = ["a", "base64" * 4, '"', "\\", "/", "\n", "é", "語", "😀", "\ud83d ", "\\u", ":"]


def make_value(generator, depth=0):
    def make_string():
        return "".join(generator.choices(STRING_FRAGMENTS, k=generator.randrange(20)))

    num_children = generator.randrange(5)
    match generator.randrange(4 if depth < 4 else 2):
        case 0:
            return generator.choice([None, True, -3, 0.25, 1e300])
        case 1:
            return make_string()
        case 2:
            return [make_value(generator, depth + 1) for _ in range(num_children)]
    return {make_string(): make_value(generator, depth + 1) for _ in range(num_children)}


@pytest.mark.parametrize("max_c_scanner_values", [0, 10**6], ids=["python", "c"])
def test_chunked_parser_matches_json_loads(monkeypatch, max_c_scanner_values):
    monkeypatch.setattr(json_parser, "MAX_DIRECT_BYTES", 0)
    monkeypatch.setattr(json_parser, "LONG_STRING_BYTES", 8)
    monkeypatch.setattr(json_parser, "MAX_C_SCANNER_VALUES", max_c_scanner_values)
    generator = random.Random(0)
    for _ in range(2000):
        monkeypatch.setattr(json_parser, "STRING_CHUNK_BYTES", generator.randrange(12, 40))
        text = json.dumps(make_value(generator), ensure_ascii=generator.random() < 0.5)
        data = bytearray(text.encode(errors="surrogatepass"))
        if generator.random() < 0.5:
            data[generator.randrange(len(data))] = generator.choice(b'"\\u1,:\n\xff')
        try:
            expected = json.loads(data)
        except ValueError:
            with pytest.raises(RequestError, match=r"^body: not valid JSON"):
                parse_json(bytes(data), "body", SETTINGS)
        else:
            assert parse_json(bytes(data), "body", SETTINGS) == expected


@pytest.mark.parametrize(
    "value",
    [
        ["😀", "A" * 400_000],
        ["😀" + "a" * 5000] * 50,
        [{}] * 9000,
        dict.fromkeys(range(30_000), 0.5),
    ],
    ids=["media", "text", "objects", "keys"],
)
def test_parser_reserves_at_least_its_peak_memory(value):
    data, reservations = json.dumps(value, ensure_ascii=False).encode(), []
    tracemalloc.start()
    try:
        parse_json(data, "body", SETTINGS, reservations.append)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes <= sum(reservations) + 4 * json_parser.STRING_CHUNK_BYTES


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (lambda: b" " * 5 * MIB, "bytes of JSON other than long strings"),
        (lambda: b'"' + b"a" * MIB + '😀"'.encode(), "characters of text"),
        (lambda: json.dumps(["é" * 1000] * 100).encode(), "characters of text"),
    ],
)
def test_document_larger_than_any_valid_request_is_rejected(data, cause):
    settings = Settings(max_text_chars=5000, max_grammar_bytes=10, max_vocab_words=10)
    with pytest.raises(RequestError, match=f"^body: .*{cause}"):
        parse_json(data(), "body", settings)


def test_too_many_distinct_keys_are_rejected(monkeypatch):
    monkeypatch.setattr(json_parser, "MAX_C_SCANNER_VALUES", 0)
    settings = Settings(max_text_chars=770, max_grammar_bytes=10, max_vocab_words=10)
    assert len(parse_json(json.dumps(dict.fromkeys(range(100))), "body", settings)) == 100
    with pytest.raises(RequestError, match="more than 100 distinct JSON keys"):
        parse_json(json.dumps(dict.fromkeys(range(200))), "body", settings)


def test_chunked_encoder_matches_single_call(monkeypatch):
    monkeypatch.setattr(json_encoder, "CHUNK_CHARS", 16)
    monkeypatch.setattr(json_encoder, "VALUES_PER_CALL", 3)
    generator = random.Random(0)
    for value in [{1: [None]}, *(make_value(generator) for _ in range(500))]:
        expected = json_encoder.encode_json(value).encode()
        assert b"".join(json_encoder.encode_json_chunks(value)) == expected


def test_large_response_is_encoded_in_chunks(url, monkeypatch):
    encoded_sizes, encode_json = [], json_encoder.encode_json

    def encode_and_record(value):
        encoded_sizes.append(len(text := encode_json(value)))
        return text

    monkeypatch.setattr(json_encoder, "encode_json", encode_and_record)
    parameters = {"min_new_tokens": 32, "max_new_tokens": 32, "top_n_tokens": 20, "details": True}
    response = http.post(url, json={"inputs": ["Hello"] * 8, "parameters": parameters})
    assert [len(item["details"]["top_tokens"]) for item in response.json()] == [32] * 8
    assert max(encoded_sizes) < len(response.content) / 8


def test_stream_backlog_is_split_without_changing_events(url, monkeypatch):
    body = {"inputs": "Hello", "max_new_tokens": 20, "num_beams": 2}  # tokens arrive together
    expected = parse_events(http.post(f"{url}/generate_stream", json=body))
    monkeypatch.setattr(request_context, "MAX_DELTAS_PER_WRITE", 3)
    actual = parse_events(http.post(f"{url}/generate_stream", json=body))
    assert len(actual) > 3
    assert [(event["index"], event["token"]["id"]) for event in actual] == [
        (event["index"], event["token"]["id"]) for event in expected
    ]


@pytest.fixture
def budget(handler, monkeypatch):
    """The handler's memory budget, with 8 MiB free."""
    budget = handler.memory_budget
    monkeypatch.setattr(budget, "capacity_bytes", budget.reserved_bytes + 8 * MIB)
    monkeypatch.setattr(budget, "timeout_s", 0.05)
    return budget


@pytest.mark.parametrize("free_bytes", [10, 100], ids=["upload", "parsing"])
def test_exhausted_budget_returns_429(url, budget, free_bytes, monkeypatch):
    monkeypatch.setattr("handlers.memory_budget.HEADROOM_FRACTION", 0)
    with RequestScope(budget) as scope:
        # An earlier request may release its memory at any time, so it must not count as used.
        num_bytes = budget.capacity_bytes - free_bytes
        with monkeypatch.context() as patch:
            patch.setattr(budget, "capacity_bytes", budget.capacity_bytes + budget.reserved_bytes)
            scope.reserve(num_bytes, "inputs")
        response = http.post(url, json=SHORT_REQUEST)
    assert (response.status_code, response.headers["retry-after"]) == (429, "1")
    assert "body needs" in response.json()["error"]
    assert http.post(url, json=SHORT_REQUEST).status_code == 200


def test_many_small_values_are_charged_for_their_parsed_size(url, budget):
    response = http.post(url, json={"inputs": [0] * (budget.capacity_bytes // 100)})
    assert response.status_code == 422
    assert response.json()["error"].startswith("body: the request needs")


def test_stalled_uploads_leave_memory_for_small_requests(url, budget):
    num_bytes = budget.capacity_bytes // 2
    headers = f"Content-Length: {num_bytes + 1}"
    with send_raw_request(url, "/", b" " * num_bytes, headers=headers):
        wait_until(lambda: budget.reserved_bytes >= num_bytes, timeout_s=20)
        assert "uploads in progress" in http.post(url, content=b" " * 2 * MIB).json()["error"]
        assert http.post(url, json=SHORT_REQUEST).status_code == 200


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_large_document_is_read_in_the_encodings_of_a_small_one(encoding):
    value = {"inputs": "語😀 " * json_parser.MAX_DIRECT_BYTES}
    data = json.dumps(value, ensure_ascii=False).encode(encoding)
    assert parse_json(data, "body", SETTINGS) == value
