"""Overlapped steps give the output of synchronous ones, and discard what they compute in vain."""

import random
from functools import partial

import pytest

from handlers.layers.kv_cache import count_required_blocks
from tests.engine.checkpoints import STOP_ID
from tests.engine.fixtures import wait_until_freed
from tests.engine.requests import make_requests, run_concurrently
from tests.reference import generate_response, get_logprobs, get_token_ids

GRAMMAR = {"type": "regex", "value": "([a-z]{1,3} is the answer; ){4}[a-z]"}
LATE_STOPS = [
    {"logit_bias": {STOP_ID: 9}},
    {"logit_bias": {STOP_ID: 100}, "min_new_tokens": 5},
    {"stop": list("aeiost")},
    {"grammar": GRAMMAR},
    {"grammar": GRAMMAR, "details": False},
    {"grammar": GRAMMAR, "stop": ["answer"]},
    {"grammar": GRAMMAR, "num_beams": 2},
    {"grammar": GRAMMAR, "do_sample": True, "seed": 1, "n": 2, "presence_penalty": 1.0},
    {"vocab_list": ["red", "a cat", "table"], "repetition_penalty": 1.2},
    {"logit_bias": {70: 50, 71: 48}, "frequency_penalty": 0.2},
]


@pytest.fixture(autouse=True)
def always_overlap_constraints(monkeypatch):
    monkeypatch.setattr("handlers.engine.scheduler.MAX_SYNCHRONOUS_CONSTRAINED_BATCH", 0)


def record_calls(handler, monkeypatch):
    """The engine's calls to the runner, in order: ("execute", step) and ("wait", None)."""
    calls, runner = [], handler.engine.model_runner
    execute_model, sample_tokens = runner.execute_model, runner.sample_tokens

    def sample_and_record(logits, rows):
        output = sample_tokens(logits, rows)
        get_output = output.get_output
        output.get_output = lambda: calls.append(("wait", None)) or get_output()
        return output

    monkeypatch.setattr(
        runner, "execute_model", lambda s: calls.append(("execute", s)) or execute_model(s)
    )
    monkeypatch.setattr(runner, "sample_tokens", sample_and_record)
    return calls


def summarize_response(handler, request):
    response = generate_response(handler, request[0], **request[1])
    return [
        (sample["generated_text"], get_token_ids(sample), get_logprobs(sample))
        if "details" in sample
        else (sample["generated_text"], None, [])
        for sample in response.get("samples", [response])
    ]


def approximate(summary):
    return [(text, ids, pytest.approx(logprobs, abs=1e-3)) for text, ids, logprobs in summary]


@pytest.mark.parametrize(
    ("overlap", "expected"),
    [
        (False, "execute wait execute wait execute wait"),
        (True, "execute execute wait execute wait wait"),
    ],
)
def test_next_step_is_launched_before_the_output_is_read(
    load_handler, monkeypatch, overlap, expected
):
    handler = load_handler(overlap=overlap, speculation=False)
    calls = record_calls(handler, monkeypatch)
    generate_response(handler, "Count", max_new_tokens=3, min_new_tokens=3)
    assert " ".join(name for name, _ in calls) == expected


def test_late_stop_wastes_one_step_whose_blocks_are_freed_after_it(load_handler, monkeypatch):
    handler, used_blocks = load_handler(overlap=True, speculation=False), []
    sample_tokens = handler.engine.model_runner.sample_tokens

    def record_used_blocks(logits, rows):
        used_blocks.append(handler.engine.get_stats().num_used_blocks)
        return sample_tokens(logits, rows)

    monkeypatch.setattr(handler.engine.model_runner, "sample_tokens", record_used_blocks)
    response = generate_response(handler, "Count", logit_bias={STOP_ID: 100})
    wait_until_freed(handler)
    assert get_token_ids(response) == [STOP_ID]
    length = response["details"]["prompt_tokens"]
    assert used_blocks == [count_required_blocks(length), count_required_blocks(length + 1)]


@pytest.mark.parametrize(
    "settings",
    [{"speculation": False}, {}, {"kv_cache_tokens": 160, "max_step_tokens": 16}],
    ids=["without speculation", "with speculation", "with preemption"],
)
def test_late_stops_grammars_and_disconnects_match_synchronous_steps(
    load_handler, monkeypatch, settings
):
    requests = make_requests(8)
    requests += [
        (prompt, {"max_new_tokens": 50} | parameters)
        for (prompt, _), parameters in zip(make_requests(20), LATE_STOPS * 2, strict=True)
    ]
    baseline = load_handler(overlap=False, speculation=False)
    expected = [approximate(summarize_response(baseline, request)) for request in requests]
    handler = load_handler(overlap=True, **settings)
    calls = record_calls(handler, monkeypatch)
    assert [summarize_response(handler, request) for request in requests] == expected

    def disconnect_after(num_events, prompt):
        events = handler.stream({"inputs": prompt, "min_new_tokens": 60, "max_new_tokens": 60})
        for _ in range(num_events):
            next(events)
        events.close()

    rng = random.Random(0)
    clients = [partial(summarize_response, handler, request) for request in requests]
    clients += [partial(disconnect_after, rng.randint(1, 9), prompt) for prompt, _ in requests[:8]]
    assert run_concurrently(lambda client: client(), clients)[: len(requests)] == expected
    assert any(chunk.has_pending_token for _, step in calls if step for chunk in step.chunks)
    assert (handler.engine.get_stats().num_preemptions > 0) == ("kv_cache_tokens" in settings)


def test_overlapped_completion_is_cached_for_the_next_turn(load_handler):
    handler = load_handler(overlap=True, speculation=False)
    first = generate_response(handler, "~", max_new_tokens=12, logit_bias={93: 100, 94: 99})
    text = "~" + first["generated_text"]
    assert handler.tokenizer.encode(text)[1:] == get_token_ids(first)
    assert generate_response(handler, text)["details"]["cached_tokens"] == 12


def test_sampler_error_fails_only_the_offending_request(load_handler, monkeypatch):
    handler = load_handler(overlap=True)
    requests = [*make_requests(8), ("Count", {"repetition_penalty": 1.75})]
    expected = [approximate(summarize_response(handler, request)) for request in requests[:-1]]
    sample_tokens = handler.engine.model_runner.sample_tokens

    def fail_on_last_request(logits, rows):
        if any(
            getattr(row, "params", None) and row.params.repetition_penalty == 1.75 for row in rows
        ):
            raise MemoryError
        return sample_tokens(logits, rows)

    def try_request(request):
        try:
            return summarize_response(handler, request)
        except RuntimeError as error:
            return str(error)

    monkeypatch.setattr(handler.engine.model_runner, "sample_tokens", fail_on_last_request)
    *results, error = run_concurrently(try_request, requests)
    assert results == expected
    assert "out of memory" in error
