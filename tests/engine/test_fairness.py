"""No single request blocks a small one, or exceeds the step and sequence limits."""

import threading
from contextlib import contextmanager

import pytest

from tests.engine.checkpoints import compute_reference_logprobs
from tests.reference import generate_response, get_logprobs, get_token_ids
from tests.tiny.common import make_image_part, make_user_message

MAX_STEP_TOKENS, MAX_RUNNING = 64, 16
LONG_OUTPUT = {"min_new_tokens": 200, "max_new_tokens": 200}
SAMPLED = {"do_sample": True, "seed": 1}
FORCED_SPAN = {"type": "regex", "value": "[ab]" + "~" * 1500 + "[ab]"}
LARGE_REQUESTS = {
    "long prompt": {"inputs": "~" * 3000},
    "wide batch": {"inputs": [f"Count {n}" for n in range(64)]} | LONG_OUTPUT,
    "batch that fills the cache": {"inputs": [f"{n}{'~' * 1021}" for n in range(8)]} | LONG_OUTPUT,
    "samples": {"inputs": [f"Count {n}" for n in range(8)], "n": 8} | SAMPLED | LONG_OUTPUT,
    "beams": {"inputs": [f"Count {n}" for n in range(8)], "num_beams": 8} | LONG_OUTPUT,
    "long choice": {"inputs": "Count", "choices": ["~" * 1500, "no"]},
    "many choices": {"inputs": ["Count", "Sum"], "choices": [f"{n} cats" for n in range(600)]},
    "forced span": {"inputs": "Count", "grammar": FORCED_SPAN, "max_new_tokens": 2000},
    "scored forced span": {
        "inputs": "Count",
        "grammar": FORCED_SPAN,
        "max_new_tokens": 2000,
        "details": True,
    },
}


@contextmanager
def run_in_background(handler, body):
    collector = handler.submit_request(handler.parse_request(body))
    try:
        yield
    finally:
        collector.cancel()


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("arrival_step", [3, 20])
@pytest.mark.parametrize("name", LARGE_REQUESTS)
def test_small_request_gets_its_first_token_within_three_steps(
    load_handler, monkeypatch, name, arrival_step, overlap
):
    handler = load_handler(
        overlap=overlap, max_step_tokens=MAX_STEP_TOKENS, max_running_sequences=MAX_RUNNING
    )
    engine, execute_model = handler.engine, handler.engine.model_runner.execute_model
    [small_id], small_request = (
        handler.tokenizer.encode("^"),
        {"inputs": "^^^", "max_new_tokens": 1},
    )
    step_sizes, running_counts, first_token_steps = [], [], []
    has_first_token = threading.Event()

    def record_step(step):
        step_sizes.append(sum(len(chunk.token_ids) for chunk in step.chunks))
        running_counts.append(engine.get_stats().num_running)
        if len(step_sizes) == arrival_step:
            handler.submit_request(handler.parse_request(small_request), has_first_token.set)
        if any(
            c.num_logits and c.end == c.prompt_length == 3 and c.token_ids[-1] == small_id
            for c in step.chunks
        ):
            first_token_steps.append(len(step_sizes))
        return execute_model(step)

    monkeypatch.setattr(engine.model_runner, "execute_model", record_step)
    with run_in_background(handler, LARGE_REQUESTS[name]):
        assert has_first_token.wait(60)
    assert first_token_steps[0] - arrival_step <= 3
    assert max(running_counts) <= MAX_RUNNING
    # The rows with logits of the last chunk, at most half a step, can exceed the budget.
    assert max(step_sizes) <= MAX_STEP_TOKENS * 3 // 2


def test_small_request_preempts_a_batch_that_fills_the_kv_cache(load_handler):
    handler = load_handler(overlap=True, kv_cache_tokens=1024)
    body = {"inputs": [f"{n}{'~' * 250}" for n in range(8)], "details": True} | LONG_OUTPUT
    expected = list(map(get_token_ids, load_handler()(body)))
    collector = handler.submit_request(handler.parse_request(body))
    generate_response(handler, "^" * 200, max_new_tokens=2)
    assert handler.engine.get_stats().num_running  # the batch has not finished
    list(collector)
    assert [[t.id for t in samples[0].tokens] for samples in collector.completions] == expected


def test_large_request_finishes_under_a_stream_of_small_ones(load_handler):
    handler, is_done = load_handler(kv_cache_tokens=256, max_step_tokens=16), threading.Event()

    def send_small_requests():
        while not is_done.is_set():
            generate_response(handler, "Count to ten", max_new_tokens=20, min_new_tokens=20)

    threads = [threading.Thread(target=send_small_requests) for _ in range(4)]
    for thread in threads:
        thread.start()
    has_finished = threading.Event()
    body = {"inputs": "~" * 250, "max_new_tokens": 4}
    handler.submit_request(handler.parse_request(body), has_finished.set)
    try:
        assert has_finished.wait(60)
    finally:
        is_done.set()
        for thread in threads:
            thread.join()


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_forced_span_scored_in_segments_matches_the_reference(saved_model, load_handler, name):
    handler, grammar = load_handler(name, max_step_tokens=8), "[ab]" + "~" * 21 + "[ab]"
    for max_new_tokens in (5, 6, 7, 11, 22, 23, 40):
        response = generate_response(
            handler,
            "Count",
            grammar={"type": "regex", "value": grammar},
            max_new_tokens=max_new_tokens,
        )
        token_ids = get_token_ids(response)
        assert len(token_ids) == min(max_new_tokens, 24)
        prompt_ids = handler.tokenizer.encode("Count")
        expected = compute_reference_logprobs(saved_model(name)[1], prompt_ids, token_ids)
        assert get_logprobs(response) == pytest.approx(expected, abs=1e-3)


def test_image_is_encoded_before_the_rest_of_an_earlier_batch(tiny_handler, monkeypatch):
    handler, request_order = tiny_handler("smolvlm", vector_cache_bytes=3), []
    runner, has_finished = handler.engine.model_runner.encoder_runner, threading.Event()
    select_batch = runner._select_batch
    conversations = [
        [make_user_message(make_image_part(seed=9200 + n), "What?")] for n in range(13)
    ]
    small, large = (
        handler.parse_request({"inputs": inputs, "max_new_tokens": 1})
        for inputs in (conversations[:1], conversations[1:])
    )

    def record_batch():
        batch = select_batch()
        request_order.append(batch[0].encoder_input.request_id)
        if len(request_order) == 1:
            handler.submit_request(small, has_finished.set)
        return batch

    monkeypatch.setattr(runner, "_max_batch_tokens", 1)
    monkeypatch.setattr(runner, "_select_batch", record_batch)
    monkeypatch.setattr("handlers.engine.engine.MIN_ENCODER_SLICE_S", 0)
    list(handler.submit_request(large))
    assert has_finished.wait(60)
    assert request_order.index(max(request_order)) <= 3
