"""Prompt lookup reduces the number of steps without changing any output."""

import pytest

from handlers import RequestError
from handlers.processing.constraints.grammars import GrammarMatcher
from tests.engine.checkpoints import STOP_ID
from tests.reference import generate_response, get_logprobs, get_token_ids

REPEATING = {"logit_bias": {70: 50, 71: 48}}


def make_regex_parameters(pattern):
    return {"grammar": {"type": "regex", "value": pattern}}


PARAMETER_SETS = {
    "greedy": REPEATING,
    "sampled": REPEATING | {"do_sample": True, "temperature": 1.0, "seed": 3},
    "samples": REPEATING
    | {"do_sample": True, "temperature": 0.8, "top_p": 0.95, "seed": 4, "n": 3},
    "penalized": REPEATING | {"repetition_penalty": 1.05, "frequency_penalty": 0.3},
    "no repeats": REPEATING | {"no_repeat_ngram_size": 6},
    "pattern": make_regex_parameters("[ab]{70}"),
    "forced between": make_regex_parameters("([ab][cd] is; ){20}"),
    "forced and sampled": make_regex_parameters("([ab] is; ){20}")
    | {"do_sample": True, "temperature": 0.3, "seed": 5},
    "words": {"vocab_list": ["red", "cat"], "no_repeat_ngram_size": 0, "min_new_tokens": 60},
}


def summarize_samples(response):
    samples = response.get("samples", [response])
    return [
        (sample["generated_text"], "details" in sample and get_token_ids(sample))
        for sample in samples
    ]


@pytest.mark.parametrize("kind", PARAMETER_SETS)
def test_ngram_speculation_reduces_steps_and_matches_baseline_output(load_handler, kind):
    baseline, speculative = load_handler(speculation=False), load_handler(overlap=False)
    for details in (False, True):  # with logprobs, forced tokens are scored in a step
        for length in (60, 23, 2, 1):
            parameters = PARAMETER_SETS[kind] | {"max_new_tokens": length, "details": details}
            if "min_new_tokens" in parameters:
                parameters["min_new_tokens"] = length
            expected, response = (
                generate_response(handler, "Count", **parameters)
                for handler in (baseline, speculative)
            )
            assert summarize_samples(response) == summarize_samples(expected)
            if details:
                assert get_logprobs(response) == pytest.approx(get_logprobs(expected), abs=1e-4)
    assert speculative.engine.get_stats().num_steps < baseline.engine.get_stats().num_steps


def test_overlap_pauses_while_drafts_are_accepted(load_handler):
    handler = load_handler(overlap=True)
    response = generate_response(handler, "Count", logit_bias={70: 100}, max_new_tokens=60)
    assert get_token_ids(response) == [70] * 60
    # The latest match of a repeated token has one token after it, so a step yields at most two.
    assert handler.engine.get_stats().num_steps < 40


def test_drafts_respect_min_new_tokens(load_handler):
    parameters = {
        "min_new_tokens": 31,
        "max_new_tokens": None,
        "logit_bias": {70: 50, STOP_ID: 100},
    }
    assert get_token_ids(generate_response(load_handler(), "Count", **parameters)) == [70] * 31 + [
        STOP_ID
    ]


@pytest.mark.parametrize("count", range(9, 13))
def test_stop_string_ends_the_completion_inside_an_accepted_draft(load_handler, count):
    handler = load_handler()
    stop = handler.tokenizer.token_bytes[70].decode() * count
    response = generate_response(
        handler, "Count", logit_bias={70: 100}, stop=[stop], max_new_tokens=None
    )
    assert get_token_ids(response) == [70] * count


def test_forced_grammar_prefix_runs_in_the_prefill_step(load_handler):
    handler = load_handler()
    text = generate_response(
        handler, "Count", details=False, **make_regex_parameters("It is [xy]")
    )["generated_text"]
    assert text in ("It is x", "It is y")
    assert handler.engine.get_stats().num_steps == 1


def test_grammar_error_on_a_rejected_draft_is_ignored(load_handler, monkeypatch):
    handler, advance, failures = load_handler(), GrammarMatcher.accept_token, []
    [x], [y] = map(handler.tokenizer.encode_plain, "xy")

    def fail_on_y(matcher, token_id):
        if token_id == y:
            failures.append(token_id)
            raise RequestError("grammar: too complex")
        return advance(matcher, token_id)

    monkeypatch.setattr(GrammarMatcher, "accept_token", fail_on_y)
    response = generate_response(
        handler, "xyxyxy", logit_bias={x: 100}, **make_regex_parameters("[xy]{3}")
    )
    assert response["generated_text"] == "xxx"
    assert failures
