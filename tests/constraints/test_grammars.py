import json
import re
import socket
from typing import Literal

import pytest
from pydantic import BaseModel, ConfigDict, Field

from handlers import RequestError
from tests.constraints.helpers import CHAT, sample_completions, stream_text
from tests.reference import generate_response


class Place(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    code: str = Field(pattern="^[A-Z]{2}$")
    floor: int | None = Field(None, ge=-2, le=40)


class Visit(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    name: str = Field(max_length=5)
    mood: Literal["肯定", 'a "quote"', "<|im_end|>", "🙂"] = Field(alias="気分")
    places: list[Place] = Field(min_length=1, max_length=2)
    paid: bool


SCHEMA = Visit.model_json_schema()
PATTERNS = [
    r"\d{3}-\d{2}",
    "^(yes|no)$",
    "[а-яё]{2,4} (肯定|否定)",
    " {2}a?\n",
    r"a/b\\?|/ \| /",
    "(?i)cat|🙂{1,2}",
    r"<\|im_end\|></s>.",
    "x?",
]


def make_regex_grammar(pattern):
    return {"type": "regex", "value": pattern}


def make_schema_grammar(value):
    return {"type": "json", "value": value}


@pytest.mark.parametrize("inputs", [CHAT, "It is"], ids=["chat", "string"])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_completions_match_the_regex(handler, inputs, pattern):
    for text, finish_reason in sample_completions(
        handler, inputs=inputs, grammar=make_regex_grammar(pattern)
    ):
        assert finish_reason == "eos_token" and re.fullmatch(pattern, text, re.ASCII)


@pytest.mark.parametrize("seed", range(2))
def test_completions_match_the_json_schema(handler, seed):
    completions = sample_completions(handler, grammar=make_schema_grammar(SCHEMA), seed=seed)
    assert len(set(completions)) > 1
    for text, finish_reason in completions:
        assert finish_reason == "eos_token" and text.startswith('{"name": "')
        Visit.model_validate_json(text)


def test_all_schema_formats_and_streaming_return_the_same_text(handler):
    text = generate_response(
        handler, CHAT, grammar=make_schema_grammar(SCHEMA), max_new_tokens=None
    )["generated_text"]
    openai_format = {"type": "json_schema", "json_schema": {"name": "visit", "schema": SCHEMA}}
    for response_format in (openai_format, {"type": "json_object", "value": SCHEMA}):
        assert (
            generate_response(handler, CHAT, response_format=response_format, max_new_tokens=None)[
                "generated_text"
            ]
            == text
        )
    assert stream_text(handler, grammar=make_schema_grammar(json.dumps(SCHEMA))) == text


def test_json_mode_returns_an_object(handler):
    closing_token_bias = {handler.tokenizer.encode_plain(text)[0]: 12 for text in '"}]'}
    completions = sample_completions(
        handler, response_format={"type": "json_object"}, logit_bias=closing_token_bias
    )
    finished_texts = [text for text, finish_reason in completions if finish_reason == "eos_token"]
    assert finished_texts and all(isinstance(json.loads(text), dict) for text in finished_texts)


def test_forced_tokens_need_no_extra_steps(handler):
    value = {"a long key that the model need not write": [1, 2, 3, "肯定"]}
    initial_num_steps = handler.engine.get_stats().num_steps
    text = generate_response(
        handler, CHAT, grammar=make_schema_grammar({"const": value}), max_new_tokens=None
    )["generated_text"]
    assert text == json.dumps(value, ensure_ascii=False)
    assert handler.engine.get_stats().num_steps - initial_num_steps <= 2


def test_truncated_completion_has_finish_reason_length(handler):
    response = generate_response(
        handler, CHAT, grammar=make_schema_grammar(SCHEMA), max_new_tokens=4, details=True
    )
    assert response["details"]["finish_reason"] == "length"
    assert response["details"]["generated_tokens"] == 4


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        (make_regex_grammar("(payload"), "unclosed group"),
        (make_regex_grammar("(?=payload)"), "look-around"),
        (make_regex_grammar(r"(payload)\1"), "backreferences"),
        (make_regex_grammar(r"\bpayload"), "word boundaries"),
        (make_regex_grammar("payload\\"), "lone backslash"),
        (make_regex_grammar(r"[^\s\S]"), "no text can satisfy"),
        (make_schema_grammar({"title": "payload", "not": {"type": "string"}}), "not"),
        (make_schema_grammar({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (
            make_schema_grammar({"uniqueItems": True, "x-guidance": {"lenient": True}}),
            "uniqueItems",
        ),
        (make_schema_grammar({"type": "string", "format": "postcode"}), "format"),
        (
            make_schema_grammar({"oneOf": [{"type": "integer"}, {"type": "number"}]}),
            "anyOf would work",
        ),
        (make_schema_grammar({"type": "integer", "minimum": 5, "maximum": 2}), "minimum"),
        (make_schema_grammar({"$ref": "#"}), "no text can satisfy"),
    ],
)
def test_unsupported_grammar_is_rejected_before_streaming(tiny_handler, grammar, cause):
    with pytest.raises(RequestError, match=f"^grammar: cannot be enforced .*{cause}") as raised:
        tiny_handler("text").stream({"inputs": CHAT, "parameters": {"grammar": grammar}})
    assert "payload" not in str(raised.value)


def test_grammar_error_uses_the_original_parameter_name(tiny_handler):
    with pytest.raises(RequestError, match=r"^response_format: cannot be enforced"):
        generate_response(
            tiny_handler("text"),
            CHAT,
            response_format={"type": "json_object", "value": {"not": {}}},
        )


def test_matcher_limit_error_fails_only_its_request(tiny_handler):
    handler = tiny_handler("text")
    with pytest.raises(RequestError, match="too complex"):
        generate_response(handler, CHAT, grammar=make_regex_grammar("[xy]a{10000000}"))
    assert (
        generate_response(handler, CHAT, grammar=make_regex_grammar("ok"))["generated_text"] == "ok"
    )
    assert handler.engine.get_stats().num_used_blocks == 0


def test_external_ref_is_neither_fetched_nor_opened(tiny_handler, tmp_path):
    schema_path = tmp_path / "schema.json"
    schema_path.write_text('{"type": "boolean"}')
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        for url in (
            f"http://127.0.0.1:{server.getsockname()[1]}/schema.json",
            schema_path.as_uri(),
        ):
            with pytest.raises(RequestError, match="must point into the schema"):
                generate_response(
                    tiny_handler("text"), CHAT, grammar=make_schema_grammar({"$ref": url})
                )
        with pytest.raises(BlockingIOError):
            server.accept()
