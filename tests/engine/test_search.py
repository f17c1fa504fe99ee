"""Beams, choices, samples and forced tokens, against transformers or brute force."""

import itertools

import pytest
import torch

from tests.engine.checkpoints import STOP_ID, compute_reference_logprobs, generate_reference_ids
from tests.reference import generate_response, get_logprobs, get_token_ids
from tests.tiny.common import CORPUS

PROMPT = "Is the cat on the table? "


@pytest.mark.parametrize("name", ["qwen3", "gpt2"])
@pytest.mark.parametrize(
    "settings",
    [
        {"num_beams": 3},
        {"num_beams": 4, "length_penalty": 0.0, "num_return_sequences": 2},
        {"num_beams": 2, "length_penalty": 2.0, "repetition_penalty": 1.2},
        {"num_beams": 3, "no_repeat_ngram_size": 1, "min_new_tokens": 4},
    ],
)
def test_beams_equal_transformers(saved_model, load_handler, name, settings):
    handler, model, has_stopped = load_handler(name), saved_model(name)[1], []
    for prompt, bias in zip(CORPUS[:3], (0.0, 7.0, 11.0), strict=True):
        response = generate_response(
            handler, prompt, max_new_tokens=10, logit_bias={STOP_ID: bias}, **settings
        )
        expected = generate_reference_ids(
            model,
            handler.tokenizer.encode(prompt),
            max_new_tokens=10,
            logits_processor=[lambda _, x, b=bias: x + b * (torch.arange(x.shape[1]) == STOP_ID)],
            **settings,
        )
        assert [get_token_ids(sample) for sample in response.get("samples", [response])] == expected
        has_stopped.append(STOP_ID in expected[0])
    assert any(has_stopped)


@pytest.mark.parametrize("name", ["llama", "mistral", "gpt2", "mamba"])
@pytest.mark.parametrize("max_scored_tokens", [40, 6, 2])  # some choices are longer than 6 tokens
def test_scores_equal_brute_force(saved_model, load_handler, name, max_scored_tokens, monkeypatch):
    monkeypatch.setattr("handlers.engine.engine.MAX_SCORED_TOKENS", max_scored_tokens)
    handler, model = load_handler(name), saved_model(name)[1]
    words = ["John", "a red cat", "肯定"]
    choices = [*words, *map(" ".join, itertools.product(words, repeat=2))]
    response = generate_response(handler, PROMPT, choices=choices)

    encode = handler.tokenizer.encode
    completions = [[*encode(choice), STOP_ID] for choice in choices]
    logprobs = [
        compute_reference_logprobs(model, encode(PROMPT), completion) for completion in completions
    ]
    expected = torch.tensor(list(map(sum, logprobs)), dtype=torch.float64).softmax(0)
    assert list(response["scores"].values()) == pytest.approx(expected.tolist(), rel=2e-3, abs=0)
    best = expected.argmax()
    assert (response["generated_text"], get_token_ids(response)) == (
        choices[best],
        completions[best],
    )
    assert get_logprobs(response) == pytest.approx(logprobs[best], abs=1e-3)


def test_small_choice_set_is_scored_in_one_step(load_handler):
    handler = load_handler()
    generate_response(handler, PROMPT, choices=["yes", "no", "there is a red cat"])
    assert handler.engine.get_stats().num_steps == 1


def test_best_of_returns_the_highest_mean_logprob(load_handler):
    handler, settings = (
        load_handler(),
        {"do_sample": True, "temperature": 1.0, "seed": 3, "max_new_tokens": 6},
    )
    samples = generate_response(handler, PROMPT, n=4, **settings)["samples"]
    assert len({tuple(get_token_ids(sample)) for sample in samples}) == 4
    best = max(samples, key=lambda sample: sum(get_logprobs(sample)) / len(get_token_ids(sample)))
    assert get_token_ids(
        generate_response(handler, PROMPT, best_of=4, **settings)
    ) == get_token_ids(best)


def test_forced_tokens_take_no_step_and_keep_their_logprobs(saved_model, load_handler):
    handler = load_handler()
    grammar = {"type": "regex", "value": "[ab] is the answer to the question [cd], and that is it"}
    response = generate_response(handler, PROMPT, grammar=grammar, max_new_tokens=None)
    assert handler.engine.get_stats().num_steps <= 5 < len(get_token_ids(response)) / 2
    expected = compute_reference_logprobs(
        saved_model("llama")[1], handler.tokenizer.encode(PROMPT), get_token_ids(response)
    )
    assert get_logprobs(response) == pytest.approx(expected, abs=1e-3)
    without_details = generate_response(
        handler, PROMPT, grammar=grammar, details=False, max_new_tokens=None
    )
    assert without_details["generated_text"] == response["generated_text"]
    for limit in range(1, 8):
        truncated = generate_response(handler, PROMPT, grammar=grammar, max_new_tokens=limit)
        assert get_token_ids(truncated) == get_token_ids(response)[:limit]
