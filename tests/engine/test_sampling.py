from collections import Counter

import pytest
import torch
import transformers

from handlers.worker.random_sampling import compute_sampling_weights
from handlers.worker.sampling_state import ParamColumns
from handlers.worker.types import SamplingParams
from tests.engine.checkpoints import STOP_ID, generate_reference_ids
from tests.reference import generate_response, get_token_ids
from tests.tiny.common import CORPUS

WARPERS = {
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
    "typical_p": transformers.TypicalLogitsWarper,
}
NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "typical_p": 1.0}
FILTERS = {"temperature": 0.7, "top_k": 40, "top_p": 0.8, "min_p": 0.05, "typical_p": 0.6}


FILTER_SETS = [*([name] for name in FILTERS), ["top_k", "top_p"], list(FILTERS)]


@pytest.mark.parametrize("names_by_row", [*([names] * 8 for names in FILTER_SETS), FILTER_SETS])
def test_filters_equal_transformers(names_by_row):
    scores = 2 * torch.randn(len(names_by_row), 500, generator=torch.Generator().manual_seed(0))
    expected = scores.clone()
    for row, names in zip(expected[:, None], names_by_row, strict=True):
        for name in names:
            row[:] = WARPERS[name](FILTERS[name])(None, row)
    params = [
        SamplingParams(**NEUTRAL | {name: FILTERS[name] for name in names})
        for names in names_by_row
    ]
    table = torch.tensor([[getattr(row, name) for name in ParamColumns._fields] for row in params])
    weights = compute_sampling_weights(scores, ParamColumns(*table.split(1, 1)), params)
    torch.testing.assert_close(weights / weights.sum(-1, keepdim=True), expected.softmax(-1))


def test_sample_frequencies_match_the_distribution(saved_model, load_handler):
    handler, counts = load_handler(), Counter()
    for seed in range(60):
        response = generate_response(
            handler,
            "The",
            do_sample=True,
            temperature=2.0,
            top_k=3,
            n=16,
            max_new_tokens=1,
            seed=seed,
        )
        counts.update(get_token_ids(sample)[0] for sample in response["samples"])
    top = (
        saved_model("llama")[1](torch.tensor([handler.tokenizer.encode("The")]))
        .logits[0, -1]
        .topk(3)
    )
    expected = dict(zip(top.indices.tolist(), (top.values / 2).softmax(0).tolist(), strict=True))
    assert {key: count / 960 for key, count in counts.items()} == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize(
    "settings",
    [{"repetition_penalty": 1.5}, {"repetition_penalty": 0.5}]
    + [{"repetition_penalty": 0.2, "no_repeat_ngram_size": size} for size in (1, 2, 3)],
)
def test_penalties_equal_transformers(saved_model, load_handler, settings):
    handler, settings = load_handler(), settings | {"max_new_tokens": 40}
    expected = generate_reference_ids(
        saved_model("llama")[1], handler.tokenizer.encode(CORPUS[1]), **settings
    )
    assert [get_token_ids(generate_response(handler, CORPUS[1], **settings))] == expected


def test_bias_frequency_and_presence_follow_openai(saved_model, load_handler):
    handler, model = load_handler(), saved_model("llama")[1]
    tokens, counts = handler.tokenizer.encode("The"), Counter()
    for _ in range(20):
        logits = model(torch.tensor([tokens])).logits[0, -1]
        logits[70] += 14
        for token_id, count in counts.items():
            logits[token_id] -= 1.5 * count + 2
        tokens.append(int(logits.argmax()))
        counts[tokens[-1]] += 1
    penalties = {"frequency_penalty": 1.5, "presence_penalty": 2, "logit_bias": {70: 14}}
    assert (
        get_token_ids(generate_response(handler, "The", max_new_tokens=20, **penalties))
        == tokens[-20:]
    )
    assert 1 < counts[70] < 20


def test_min_new_tokens_bans_stop_tokens(load_handler):
    ids = get_token_ids(
        generate_response(load_handler(), "The", min_new_tokens=5, logit_bias={STOP_ID: 100})
    )
    assert ids.index(STOP_ID) == 5


def test_ban_is_ignored_if_the_constraint_allows_nothing_else(load_handler):
    grammar = {"type": "regex", "value": "[~]{2,}"}
    response = generate_response(
        load_handler(), "~~~", grammar=grammar, no_repeat_ngram_size=1, min_new_tokens=4
    )
    assert response["generated_text"] == "~~~~"
