"""A completion must not depend on batching, caching, chunking, preemption or overlap."""

import time
from functools import partial

import pytest
import torch

from handlers import GenerationError, RequestError
from tests.engine.fixtures import wait_until_freed
from tests.engine.requests import generate_token_ids, make_requests, run_concurrently
from tests.reference import generate_response, get_token_ids
from tests.tiny.common import CORPUS, make_image_part, make_user_message

with_and_without_overlap = pytest.mark.parametrize("overlap", [False, True])


@pytest.mark.parametrize(
    ("name", "overlap"), [("mistral", False), ("mistral", True), ("gpt2", None)]
)
def test_concurrent_requests_match_sequential_ones(load_handler, name, overlap):
    requests = make_requests(16 if name == "mistral" else 8)
    baseline = load_handler(name, speculation=False, overlap=False)
    expected = [generate_token_ids(baseline, request) for request in requests]
    large_cache = load_handler(name, overlap=overlap)
    small_steps = load_handler(name, overlap=overlap, max_step_tokens=5, max_running_sequences=2)
    small_cache = load_handler(name, overlap=overlap, kv_cache_tokens=128)
    for handler in (large_cache, large_cache, small_steps, small_cache):  # cold, then warm
        assert run_concurrently(partial(generate_token_ids, handler), requests) == expected
    assert small_cache.engine.get_stats().num_preemptions > 0


@with_and_without_overlap
def test_preempted_media_are_reencoded_without_an_encoder_cache(tiny_handler, overlap):
    conversations = [
        [make_user_message(make_image_part(seed=seed % 4), f"What is {seed}?")] for seed in range(8)
    ]
    generate = partial(generate_response, max_new_tokens=40, min_new_tokens=40)
    expected = [generate(tiny_handler("smolvlm"), conversation) for conversation in conversations]
    handler = tiny_handler(
        "smolvlm",
        kv_cache_tokens=2 * expected[0]["details"]["prompt_tokens"] + 44,
        vector_cache_bytes=1,
        max_step_tokens=64,
        overlap=overlap,
    )
    responses = run_concurrently(partial(generate, handler), conversations)
    assert list(map(get_token_ids, responses)) == list(map(get_token_ids, expected))
    assert handler.engine.get_stats().num_preemptions > 0
    wait_until_freed(handler)


@with_and_without_overlap
def test_repeated_prompt_hits_the_prefix_cache(load_handler, overlap):
    handler = load_handler(overlap=overlap)
    first = generate_response(handler, CORPUS[0], max_new_tokens=8)["details"]
    second = generate_response(handler, CORPUS[0], max_new_tokens=8)["details"]
    assert first["cached_tokens"] == 0
    assert second["cached_tokens"] >= second["prompt_tokens"] - 4


@with_and_without_overlap
def test_closing_a_stream_cancels_the_request(load_handler, overlap):
    handler = load_handler(overlap=overlap)
    parameters = {"max_new_tokens": 4000, "min_new_tokens": 4000}
    events = handler.stream({"inputs": "Count", "parameters": parameters})
    next(events)
    events.close()
    wait_until_freed(handler)
    assert handler.engine.get_stats().num_steps < 4000


def test_overlong_prompt_error_names_both_lengths(load_handler):
    handler = load_handler(kv_cache_tokens=32)
    length = len(handler.tokenizer.encode(CORPUS[1] * 2))
    with pytest.raises(RequestError, match=rf"{length} tokens.*\b32\b"):
        generate_response(handler, CORPUS[1] * 2)
    details = generate_response(
        handler, CORPUS[1] * 2, truncate=20, min_new_tokens=50, max_new_tokens=None
    )["details"]
    assert (details["prompt_tokens"], details["generated_tokens"]) == (20, 12)


def collect_results(handler, prompts):
    def try_request(prompt):
        try:
            return get_token_ids(generate_response(handler, prompt, max_new_tokens=12))
        except GenerationError as error:
            return str(error)

    return run_concurrently(try_request, prompts)


@with_and_without_overlap
def test_forward_error_fails_only_the_offending_request(load_handler, monkeypatch, overlap):
    handler, prompts = load_handler(overlap=overlap), [*CORPUS[:3], "The ~ sign", *CORPUS[3:]]
    expected = collect_results(load_handler(), prompts)
    [bad_id], forward = handler.tokenizer.encode("~"), handler.engine.model_runner.execute_model

    def raise_error(step):
        time.sleep(0.01)  # lets the others join the batch
        if any(
            bad_id in chunk.token_ids and chunk.start < chunk.prompt_length for chunk in step.chunks
        ):
            raise torch.OutOfMemoryError
        return forward(step)

    monkeypatch.setattr(handler.engine.model_runner, "execute_model", raise_error)
    results = collect_results(handler, prompts)
    assert "out of memory" in results.pop(3)
    assert results == expected[:3] + expected[4:]


@with_and_without_overlap
def test_non_finite_logits_do_not_affect_later_requests(load_handler, overlap):
    handler, prompts = (
        load_handler(overlap=overlap, kv_cache_tokens=128),
        ["Is the cat", "Is the cat on the table?", "No"],
    )
    expected = collect_results(load_handler(), prompts)
    [bad_id] = handler.tokenizer.encode("~")
    handler.engine.model_runner.model.embed_tokens[bad_id] = torch.nan
    assert "not finite" in collect_results(handler, ["Is the cat on the table?" + "~" * 100])[0]
    assert collect_results(handler, prompts) == expected


@with_and_without_overlap
def test_cuda_error_stops_the_engine(load_handler, monkeypatch, overlap):
    handler, calls = load_handler(overlap=overlap), []
    handler.engine.on_fatal = lambda: calls.append("fatal")

    def raise_error(step):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(handler.engine.model_runner, "execute_model", raise_error)
    for _ in range(2):
        with pytest.raises(GenerationError, match="stopped"):
            generate_response(handler, "Hello")
    assert not handler.engine.is_alive
    handler.close()
    assert calls == ["fatal"]
