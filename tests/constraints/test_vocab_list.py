from itertools import product
from random import Random

import pytest

from handlers import RequestError
from handlers.processing.constraints import ConstraintCompiler
from handlers.processing.constraints.parsers import WordParser
from handlers.processing.constraints.tokens import WordMatcher
from handlers.request import Parameters
from handlers.request_scope import RequestScope
from tests.constraints.helpers import (
    CHAT,
    is_word_sequence,
    sample_completions,
    stream_text,
)
from tests.reference import generate_response

FRAGMENTS = [*'ab"\\|/肯定否🙂éд▁\x7f\n', "the", "cat", "a b", "<|im_end|>", "</s>", "<think>"]
LABELS = ["negative", "positive"]


def make_random_words(random):
    words = ("".join(random.choices(FRAGMENTS, k=random.randint(1, 3))) for _ in range(12))
    return [word.strip() for word in words if word.strip()]


@pytest.mark.parametrize("seed", range(6))
def test_completions_contain_only_complete_listed_words(handler, seed):
    words = make_random_words(Random(seed))
    completions = sample_completions(handler, vocab_list=words, max_new_tokens=24, seed=seed)
    assert any(text for text, _ in completions)
    for text, finish_reason in completions:
        assert is_word_sequence(text, words) or (text, finish_reason) == ("", "length")


@pytest.mark.parametrize("words", [LABELS, ["肯定", "否定"]])
def test_completion_can_stop_or_continue_after_a_word(handler, words):
    completions = sample_completions(handler, 16, vocab_list=words, temperature=100)
    assert all(is_word_sequence(text, words) for text, _ in completions)
    assert any(
        text in words and finish_reason == "eos_token" for text, finish_reason in completions
    )
    assert any(" " in text for text, _ in completions)


def test_any_word_can_follow_a_phrase_prefix(handler):
    words = ["a", "a b", "c"]
    completions = sample_completions(
        handler, 16, vocab_list=words, min_new_tokens=12, max_new_tokens=12
    )
    assert all(is_word_sequence(text, words) for text, _ in completions)
    assert any("a c" in text for text, _ in completions)
    assert any("a b" in text for text, _ in completions)


def test_length_limit_drops_the_partial_word_in_responses_and_streams(handler):
    words, texts = ["肯定", "no way"], []
    for limit in range(1, 16):
        parameters = {"vocab_list": words, "max_new_tokens": limit, "min_new_tokens": limit}
        texts.append(generate_response(handler, CHAT, **parameters)["generated_text"])
        assert stream_text(handler, **parameters) == texts[-1]
    assert texts[0] == "" != texts[-1]
    assert all(is_word_sequence(text, words) for text in texts if text)


def test_stop_string_drops_the_partial_word(handler):
    response = generate_response(
        handler, CHAT, vocab_list=["negative"], stop=["tive"], max_new_tokens=None
    )
    assert (response["generated_text"], response["details"]["finish_reason"]) == (
        "",
        "stop_sequence",
    )


@pytest.mark.parametrize(("prompt", "separator"), [("It is", " "), ("It is ", ""), ("It is\n", "")])
def test_raw_prompt_and_completion_have_one_separator(handler, prompt, separator):
    text = handler({"inputs": prompt, "vocab_list": LABELS})[0]["generated_text"]
    assert text.startswith(prompt + separator)
    assert is_word_sequence(text.removeprefix(prompt + separator), LABELS)


def test_default_token_limit_excludes_the_prompt(handler):
    prompt = "word " * 40
    response = generate_response(handler, prompt, vocab_list=LABELS, max_new_tokens=None)
    assert response["details"]["prompt_tokens"] >= 40
    assert is_word_sequence(response["generated_text"].removeprefix(prompt), LABELS)


def test_alternative_tokenization_cannot_repeat_a_trigram(handler):
    words = ["is", "the", "cat", "and", "a"]
    assert all(len(handler.tokenizer.encode_plain(f" {word}")) == 1 for word in words)
    response = generate_response(
        handler, "7", vocab_list=words, min_new_tokens=12, max_new_tokens=12
    )
    generated = response["generated_text"].split()[1:]
    assert len(set(zip(generated, generated[1:], generated[2:], strict=False))) == 10


def test_bitmask_allows_exactly_the_valid_continuations():
    random, stop_id = Random(0), 31
    for _ in range(50):
        first_words, later_words = (
            [tuple(random.choices(range(3), k=random.randint(1, 3))) for _ in range(3)]
            for _ in range(2)
        )
        valid_sequences = {
            sum(rest, first_word)
            for first_word in first_words
            for num_words in range(7)
            for rest in product(later_words, repeat=num_words)
        }
        matcher, token_ids = WordMatcher(first_words, later_words, [stop_id], 32), ()
        forced_ids = []
        while len(token_ids) < 6:
            num_tokens = len(token_ids)
            expected = {
                (*sequence, stop_id)[num_tokens]
                for sequence in valid_sequences
                if sequence[:num_tokens] == token_ids
            }
            if forced_ids:
                assert expected == {forced_ids[0]}
                token_ids += (forced_ids.pop(0),)
                continue
            bitmask = matcher.get_token_bitmask().item()
            assert {bit for bit in range(32) if bitmask >> bit & 1} == expected
            token_ids += (random.choice(sorted(expected - {stop_id})),)
            forced_ids = matcher.accept_token(token_ids[-1])


def test_vocab_list_overrides_an_ngram_ban_on_all_allowed_tokens(handler):
    no_stop = {
        "min_new_tokens": 20,
        "max_new_tokens": None,
        "logit_bias": dict.fromkeys(handler.stop_token_ids, -100),
    }
    response = generate_response(
        handler, CHAT, vocab_list=["cat"], no_repeat_ngram_size=1, **no_stop
    )
    text = response["generated_text"]
    assert is_word_sequence(text, ["cat"]) and text.count("cat") > 2


def test_beam_search_respects_vocab_list(handler):
    words = ["肯定", "否定", "a cat"]
    response = generate_response(
        handler, CHAT, vocab_list=words, num_beams=3, n=3, max_new_tokens=None
    )
    completions = response["samples"]
    assert len({str(completion["details"]["tokens"]) for completion in completions}) == 3
    assert all(is_word_sequence(completion["generated_text"], words) for completion in completions)


def test_entries_are_stripped_of_whitespace(handler):
    completions = sample_completions(handler, vocab_list=[" cat", "dog "])
    assert all(is_word_sequence(text, ["cat", "dog"]) for text, _ in completions)


def test_large_vocab_list_is_enforced_and_compiled_once(tiny_handler):
    handler, random = tiny_handler("text"), Random(0)
    words = ["".join(random.choices("abcdefghijklmnopqrstuvwxyz", k=8)) for _ in range(50_000)]
    response = generate_response(
        handler, CHAT, vocab_list=words, min_new_tokens=60, max_new_tokens=60
    )
    text = response["generated_text"]
    assert len(text.split(" ")) > 4 and set(text.split(" ")) <= set(words)
    compiler = ConstraintCompiler(
        handler.tokenizer, handler.engine.vocab_size, handler.stop_token_ids, handler.memory_budget
    )
    with RequestScope(handler.memory_budget) as scope:
        first, second = (
            compiler.bind_request(Parameters(vocab_list=words), scope, b"")(None) for _ in range(2)
        )
    assert first.matcher is second.matcher is not None


@pytest.mark.parametrize("words", ["yes no", [""], [1, 2], [], ["\ud800"]])
def test_invalid_vocab_list_is_rejected(tiny_handler, words):
    with pytest.raises(RequestError, match="vocab_list"):
        tiny_handler("text")({"inputs": "It is", "vocab_list": words})


@pytest.mark.parametrize("inputs", ["", None])
def test_empty_prompt_is_rejected(tiny_handler, inputs):
    with pytest.raises(RequestError, match="inputs"):
        tiny_handler("text")({"inputs": inputs, "vocab_list": LABELS})


def test_word_parser_returns_the_longest_complete_word_sequence():
    random, words = Random(0), ["a", "ab", "a b", "b a b", "ba"]
    for _ in range(300):
        full_text = " ".join(random.choices(words, k=6))
        prefix = full_text[: random.randint(0, len(full_text))]
        word_ends = [end for end in range(len(prefix) + 1) if prefix[end : end + 1] in ("", " ")]
        expected = prefix[
            : max((end for end in word_ends if is_word_sequence(prefix[:end], words)), default=0)
        ]
        parser = WordParser(frozenset(words), 5, " ", keep_leading_space=False)
        first, second = sorted(random.choices(range(len(prefix) + 2), k=2))
        chunks = [f" {prefix}"[:first], f" {prefix}"[first:second], f" {prefix}"[second:]]
        deltas = [parser.parse_delta(chunk, final=index == 2) for index, chunk in enumerate(chunks)]
        assert "".join(delta.text for delta in deltas) == expected
