"""Clients share no cached result, and an error's `field` contains none of their text."""

import pytest

from handlers.errors import RequestError
from handlers.request_scope import RequestScope
from tests.budget.helpers import run_request
from tests.tiny.common import make_image_part, make_user_message

# (client_id, cache_salt): five scopes, of which the last two concatenate to the same text.
CACHE_SCOPES = [("alice", None), ("bob", None), ("", None), ("alice", "x"), ("alic", "ex")]


def run_as_client(handler, body, client_id, cache_salt):
    body = body | {"cache_salt": cache_salt, "details": True, "max_new_tokens": 1}
    with RequestScope(handler.memory_budget, client_id) as scope:
        return run_request(handler, body, scope)[0]["details"]


@pytest.mark.parametrize("truncate", [None, 24])
def test_prefix_cache_is_scoped(tiny_handler, truncate):
    handler = tiny_handler("text")
    body = {"inputs": f"A private prompt, truncated to {truncate}. " * 8, "truncate": truncate}
    for cache_scope in CACHE_SCOPES:
        assert run_as_client(handler, body, *cache_scope)["cached_tokens"] == 0
        assert run_as_client(handler, body, *cache_scope)["cached_tokens"] > 0


def test_media_caches_are_scoped(tiny_handler, monkeypatch):
    handler, calls = tiny_handler("smolvlm"), []
    for name in ("_preprocess", "_encode"):
        function = getattr(handler.mm_processor, name)
        monkeypatch.setattr(
            handler.mm_processor,
            name,
            lambda *args, name=name, function=function: calls.append(name) or function(*args),
        )
    body = {"inputs": [make_user_message(make_image_part(seed=7301), "What?")]}
    for cache_scope in CACHE_SCOPES * 2:
        run_as_client(handler, body, *cache_scope)
    assert calls == ["_preprocess", "_encode"] * len(CACHE_SCOPES)


@pytest.mark.parametrize(
    ("method", "parameters"),
    [
        ("_compile_choices", {"choices": ["private", "choices"]}),
        ("_compile_words", {"vocab_list": ["private", "words"]}),
        ("_compile_grammar", {"grammar": {"type": "regex", "value": "private|pattern"}}),
    ],
)
def test_constraint_cache_is_scoped(tiny_handler, monkeypatch, method, parameters):
    handler, calls = tiny_handler("text"), []
    compiler = handler._input_processor._constraint_compiler
    function = getattr(compiler, method)
    monkeypatch.setattr(compiler, method, lambda *args: calls.append(1) or function(*args))
    for cache_scope in CACHE_SCOPES * 2:
        run_as_client(handler, {"inputs": "Hi"} | parameters, *cache_scope)
    assert len(calls) == len(CACHE_SCOPES)


@pytest.mark.parametrize(
    ("body", "expected_field"),
    [
        ({"max_tokens": -1}, "max_tokens"),
        ({"cache_salt": 5}, "cache_salt"),
        ({"SECRET": 1}, "parameters"),
        ({"SECRET": "\ud800"}, "parameters"),
        ({"logit_bias": {"SECRET": 1}}, "logit_bias"),
        ({"inputs": [{"role": "SECRET"}]}, "inputs[0].role"),
        ({"inputs": [{"role": "user", "content": "Hi", "SECRET": 1}]}, "inputs[0]"),
        ({"inputs": [{"role": "user", "content": "Hi", "SECRET: x": 1}]}, "inputs[0]"),
        ({"grammar": {"type": "regex", "value": "a", "SECRET": 1}}, "grammar"),
    ],
)
def test_error_field_is_safe_to_log(tiny_handler, body, expected_field):
    with pytest.raises(RequestError) as exc_info:
        tiny_handler("text").parse_request({"inputs": "Hi"} | body)
    assert exc_info.value.field == expected_field
