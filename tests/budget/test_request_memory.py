"""The memory and the tokenizer work of prompts, outputs and constraints."""

from random import Random

import pytest

from handlers.errors import OverloadedError, RequestCancelledError, RequestError
from handlers.processing import prepared_request
from handlers.processing.constraints import ConstraintCompiler
from handlers.processing.tokenization import (
    WINDOW_CHARS,
    tokenize_prefix,
    tokenize_suffix,
    validate_text_length,
)
from handlers.request import Parameters
from handlers.request_scope import RequestScope
from handlers.settings import MIB
from tests.budget.helpers import create_scope, run_request

FRAGMENTS = [
    "the",
    " cat",
    " ",
    "   ",
    "\n",
    "\n\n",
    "1234567",
    "a" * 300,
    ".",
    "'s",
    "é",
    "中文。",
]
WIDE_BODY = {"inputs": ["Hi"] * 16, "n": 16, "do_sample": True, "details": True, "top_n_tokens": 20}


def make_text(seed, num_fragments=3000):
    return "".join(Random(seed).choices(FRAGMENTS, k=num_fragments))


def make_words(seed, num_words=2000):
    random = Random(seed)
    return ["".join(random.choices("abcdefghijklmnop", k=8)) for _ in range(num_words)]


@pytest.fixture
def handler(tiny_handler):
    return tiny_handler("text")


@pytest.fixture
def encoded_lengths(handler, monkeypatch):
    lengths, encode = [], handler.tokenizer.encode

    def record_length(text, **options):
        lengths.append(len(text))
        return encode(text, **options)

    monkeypatch.setattr(handler.tokenizer, "encode", record_length)
    return lengths


@pytest.mark.parametrize("is_chat", [False, True])
def test_oversized_text_is_rejected_without_tokenizing_it(handler, encoded_lengths, is_chat):
    text = "word " * 390_000
    with pytest.raises(RequestError, match=r"^inputs: .*context length"):
        handler({"inputs": [{"role": "user", "content": text}] if is_chat else text})
    assert sum(encoded_lengths) <= 6 * handler.engine.context_length + WINDOW_CHARS


def test_text_of_long_tokens_is_not_rejected():
    def encode(text):
        return [0] * -(-len(text) // 128)

    validate_text_length(" " * 128 * 999, encode, 1000, create_scope(64 * MIB))
    with pytest.raises(RequestError, match="context length"):
        validate_text_length(" " * 128 * 9999, encode, 1000, create_scope(64 * MIB))


def test_truncate_tokenizes_only_a_suffix(handler, encoded_lengths):
    text = make_text(0, 20_000)
    request = handler.parse_request({"inputs": text, "truncate": 20})
    prepared = handler._input_processor.prepare_request(
        request, create_scope(64 * MIB), logprobs=False
    )
    assert sum(encoded_lengths) < len(text) / 20
    expected_ids = handler.tokenizer.encode(text, add_special_tokens=True)[-20:]
    assert prepared._engine_requests[0].prompt.token_ids == expected_ids


@pytest.mark.parametrize("family", ["text", "kimi_vl", "multi_token"])
def test_partial_tokenization_equals_full_tokenization(tiny_handler, family):
    encode, scope = tiny_handler(family).tokenizer.encode, create_scope(256 * MIB)
    for text in [*map(make_text, range(5)), "7" * 20_001, "word" + " " * 20_001, "short"]:
        expected_ids = encode(text)
        for count in (1, 50, 700):
            assert tokenize_suffix(text, encode, count, scope, "")[-count:] == expected_ids[-count:]
            assert tokenize_prefix(text, encode, count, scope, "")[:count] == expected_ids[:count]


def test_tokenizer_memory_is_reserved_first(handler, encoded_lengths):
    with pytest.raises(RequestError, match=r"^inputs: .*memory_budget_bytes"):
        run_request(handler, {"inputs": "a" * 10_000, "truncate": 8}, create_scope(MIB))
    assert not encoded_lengths


def test_wide_request_reserves_its_outputs_before_it_runs(handler):
    body, num_steps = WIDE_BODY | {"max_new_tokens": 128}, handler.engine.get_stats().num_steps
    with pytest.raises(RequestError, match="memory_budget_bytes"):
        run_request(handler, body, create_scope(400 * MIB))
    scope = create_scope(1024 * MIB)
    RequestScope(scope.budget).reserve(700 * MIB, "inputs")
    with pytest.raises(OverloadedError):
        run_request(handler, body, scope)
    assert handler.engine.get_stats().num_steps == num_steps


def test_choice_scores_are_reserved_for_each_conversation(handler):
    body = {"inputs": ["Hi"] * 256, "choices": make_words(0)}
    with pytest.raises(RequestError, match=r"^choices: .*memory_budget_bytes"):
        run_request(handler, body, create_scope(64 * MIB))


def test_huge_max_new_tokens_reserves_little(handler):
    def get_reserved_bytes(max_new_tokens):
        scope = create_scope(MIB)
        request = handler.parse_request({"inputs": "Hi", "max_new_tokens": max_new_tokens})
        handler.submit_request(request, scope=scope).cancel()
        return scope.reserved_bytes

    assert get_reserved_bytes(2**31 - 1) == get_reserved_bytes(512)


@pytest.mark.parametrize("top_n_tokens", [0, 5])
def test_reservation_grows_with_the_output(handler, monkeypatch, top_n_tokens):
    body = {"inputs": "Hi", "max_new_tokens": 40, "details": True, "top_n_tokens": top_n_tokens}
    body |= {"allowed_token_ids": [70, 71], "logit_bias": {70: 100}}
    expected = run_request(handler, body, full_scope := create_scope(MIB))
    monkeypatch.setattr(prepared_request, "INITIAL_OUTPUT_TOKENS", 4)
    scope = create_scope(MIB)
    assert run_request(handler, body, scope) == expected
    assert scope.reserved_bytes == full_scope.reserved_bytes
    with pytest.raises(RequestError, match="memory_budget_bytes"):
        run_request(handler, body, create_scope(scope.reserved_bytes * 3 // 4))


def test_public_calls_release_their_memory(tiny_handler):
    handler = tiny_handler("text", memory_budget_bytes=64 * MIB)
    body = {"inputs": "Hi", "max_new_tokens": 2, "vocab_list": ["yes", "no"]}
    handler(body)
    list(handler.stream(body))
    list(handler.submit_request(handler.parse_request(body)))
    with pytest.raises(RequestError):
        handler.stream(body | {"logit_bias": {10**9: 1}})
    unstarted_events = handler.stream(body)
    assert handler.memory_budget.reserved_bytes > 0
    del unstarted_events
    assert handler.memory_budget.reserved_bytes == 0


def create_compiler(handler, budget):
    vocab_size = handler.engine.vocab_size
    return ConstraintCompiler(handler.tokenizer, vocab_size, handler.stop_token_ids, budget)


def compile_words(compiler, scope, seed):
    return compiler.bind_request(Parameters(vocab_list=make_words(seed)), scope, b"")(None)


def test_constraint_cache_is_bounded_by_bytes(handler):
    budget = create_scope(80 * MIB).budget  # its cache holds 5 MiB
    compiler = create_compiler(handler, budget)

    def get_matcher(seed):
        with RequestScope(budget) as scope:
            return compile_words(compiler, scope, seed).matcher

    matchers = [get_matcher(seed) for seed in range(4)]
    assert get_matcher(3) is matchers[3]
    assert get_matcher(0) is not matchers[0]


def test_shared_constraint_is_counted_once_until_its_last_request_ends(handler):
    first = create_scope(8 * MIB)
    budget, second = first.budget, RequestScope(first.budget)
    compiler = create_compiler(handler, budget)
    constraint = compile_words(compiler, first, 0)
    assert compile_words(compiler, second, 0).matcher is constraint.matcher
    first.close()
    assert budget.reserved_bytes == constraint.num_bytes > 0
    second.close()
    assert budget.reserved_bytes == 0


@pytest.mark.parametrize("name", ["vocab_list", "choices", "grammar"])
def test_compilation_is_reserved_first(handler, name):
    words = make_words(9)
    value = {"type": "json", "value": {"enum": words}} if name == "grammar" else words
    with pytest.raises(RequestError, match=f"^{name}: .*memory_budget_bytes"):
        run_request(handler, {"inputs": "Hi", name: value}, create_scope(MIB))


def test_cancellation_stops_compilation(handler, monkeypatch):
    scope, texts, encode = create_scope(64 * MIB), [], handler.tokenizer.encode_plain
    monkeypatch.setattr(
        handler.tokenizer,
        "encode_plain",
        lambda text: texts.append(text) or scope.cancel() or encode(text),
    )
    with pytest.raises(RequestCancelledError):
        compile_words(create_compiler(handler, scope.budget), scope, 0)
    assert len(texts) == 1


def test_conversations_of_a_batch_share_their_choices(handler):
    request = handler.parse_request({"inputs": ["A", "B"], "choices": make_words(1)})
    prepared = handler._input_processor.prepare_request(
        request, create_scope(64 * MIB), logprobs=False
    )
    first, second = (request.generation_params for request in prepared._engine_requests)
    assert first.choices is second.choices
