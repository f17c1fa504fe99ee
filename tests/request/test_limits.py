import codecs

import pytest

from handlers.errors import RequestError
from handlers.request import parse_json
from handlers.settings import Settings
from tests.request.parsing import SETTINGS, get_request_error, make_user_chat, parse_body

IMAGE_PART = {"type": "image_url", "image_url": "https://files.test/a"}


def make_words(size):
    return [f"word{index}" for index in range(size)]


def make_nested_schema(depth):
    return {"not": make_nested_schema(depth - 1)} if depth > 1 else {}


@pytest.mark.parametrize(
    ("setting", "make_body"),
    [
        ("max_text_chars", lambda size: {"inputs": ["a", "b" * (size - 1)]}),
        ("max_text_chars", lambda size: {"choices": ["a", "b" * (size - 1)]}),
        ("max_batch_size", lambda size: {"inputs": make_words(size)}),
        (
            "max_media_items",
            lambda size: {
                "inputs": [make_user_chat(IMAGE_PART), make_user_chat(*[IMAGE_PART] * (size - 1))]
            },
        ),
        ("max_video_frames", lambda size: {"num_frames": size}),
        ("max_stop_strings", lambda size: {"stop": make_words(size)}),
        ("max_choices", lambda size: {"choices": make_words(size)}),
        ("max_choices", lambda size: {"candidate_labels": ",".join(make_words(size))}),
        ("max_vocab_words", lambda size: {"vocab_list": make_words(size)}),
        ("max_vocab_words", lambda size: {"allowed_token_ids": list(range(size))}),
        ("max_vocab_words", lambda size: {"logit_bias": dict.fromkeys(range(size), 1)}),
        ("max_beams", lambda size: {"num_beams": size}),
        ("max_beams", lambda size: {"n": size}),
        ("max_beams", lambda size: {"best_of": size, "do_sample": True}),
        ("max_grammar_bytes", lambda size: {"grammar": {"type": "regex", "value": "a" * size}}),
        (
            "max_json_depth",
            lambda size: {"grammar": {"type": "json", "value": make_nested_schema(size)}},
        ),
    ],
)
def test_limit_is_inclusive_and_the_error_names_the_setting(setting, make_body):
    parse_body({"inputs": "Hi"} | make_body(5), **{setting: 5})
    message = get_request_error({"inputs": "Hi"} | make_body(6), **{setting: 5})
    assert "the limit is 5" in message and f"`{setting}`" in message


def test_empty_parts_count_toward_max_text_chars():
    assert "max_text_chars" in get_request_error(
        {"inputs": make_user_chat(*[""] * 50, "Hi")}, max_text_chars=20
    )


def test_labels_count_toward_max_text_chars_once_per_input():
    body = {"inputs": make_words(10), "candidate_labels": make_words(20)}
    assert "max_text_chars" in get_request_error(body, max_text_chars=1000)


def test_circular_schema_is_rejected():
    schema = {}
    schema["not"] = schema
    assert "JSON-serializable" in get_request_error(
        {"inputs": "Hi", "grammar": {"type": "json", "value": schema}}
    )


def test_parse_json_accepts_str_and_bytes():
    for text in ('{"é": [1]}', '{"é": [1]}'.encode(), codecs.BOM_UTF8 + '{"é": [1]}'.encode()):
        assert parse_json(text, "body", SETTINGS) == {"é": [1]}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"SECRET": ', r"not valid JSON: Expecting value \(line 1, column 12\)"),
        (b'"SECRET\xff"', "not valid JSON"),
        ("9" * 5000, "not valid JSON"),
        ("[" * 65 + "]" * 65, "max_json_depth"),
        ("[" * 200_000, "max_json_depth"),
    ],
    ids=range(5),
)
def test_invalid_json_is_rejected(text, cause):
    with pytest.raises(RequestError, match=f"^body: .*{cause}") as raised:
        parse_json(text, "body", SETTINGS)
    assert "SECRET" not in str(raised.value)


def test_too_many_json_values_are_rejected_before_parsing():
    settings = Settings(max_text_chars=10, max_grammar_bytes=10, max_vocab_words=10)
    with pytest.raises(RequestError, match="more than 40 JSON values"):
        parse_json(b"[" + b"[]," * 30 + b"unfinished", "body", settings)
    with pytest.raises(RequestError, match="JSON lists and objects"):
        parse_json(b"[" + b"[]," * 300_000 + b"unfinished", "body", Settings())
