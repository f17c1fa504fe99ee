"""`allowed_token_ids`, mixed constraints in one batch, and constraints with media input."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from handlers import RequestError
from tests.constraints.helpers import CHAT, is_word_sequence
from tests.reference import generate_response
from tests.subprocesses import run_python
from tests.tiny.common import make_image_part, make_user_message
from tests.tiny.registry import FAMILIES

WORDS = ["肯定", "否定", "a cat"]
DIGITS_GRAMMAR = {"type": "regex", "value": r"\d{2,4}"}


def test_allowed_token_ids_permits_only_listed_and_stop_tokens(handler):
    allowed_ids = {0, 31, 32, 63, 300, handler.engine.vocab_size - 1}
    sampling = {"do_sample": True, "temperature": 50, "n": 16, "seed": 0, "max_new_tokens": None}
    completions = generate_response(handler, CHAT, allowed_token_ids=list(allowed_ids), **sampling)[
        "samples"
    ]
    generated_ids = {
        token["id"] for completion in completions for token in completion["details"]["tokens"]
    }
    assert generated_ids == allowed_ids | handler.stop_token_ids
    assert all(completion["details"]["finish_reason"] == "eos_token" for completion in completions)


def test_out_of_range_allowed_token_id_is_rejected(handler):
    for token_id in (-1, handler.engine.vocab_size, 2**40):
        with pytest.raises(RequestError, match="allowed_token_ids"):
            generate_response(handler, CHAT, allowed_token_ids=[5, token_id])


def test_concurrent_constraints_match_sequential_outputs(handler):
    constraints = [
        {},
        {"vocab_list": WORDS},
        {"choices": WORDS},
        {"grammar": DIGITS_GRAMMAR},
        {"allowed_token_ids": [70, 71, 72]},
    ]

    def generate_text(index):
        parameters = constraints[index % len(constraints)] | {"max_new_tokens": 16}
        return generate_response(handler, f"Question {index}:", **parameters)["generated_text"]

    with ThreadPoolExecutor(15) as pool:
        concurrent_texts = list(pool.map(generate_text, range(15)))
    assert concurrent_texts == [generate_text(index) for index in range(15)]


@pytest.mark.parametrize("family", FAMILIES)
def test_constraints_apply_to_every_family_with_image_input(tiny_handler, family):
    handler = tiny_handler(family)
    messages = [
        make_user_message(*[make_image_part()] * ("image" in handler.modalities), "What is it?")
    ]
    assert generate_response(handler, messages, choices=WORDS)["generated_text"] in WORDS
    assert is_word_sequence(
        generate_response(handler, messages, vocab_list=WORDS, max_new_tokens=None)[
            "generated_text"
        ],
        WORDS,
    )
    assert re.fullmatch(
        "[0-9]{2,4}", generate_response(handler, messages, grammar=DIGITS_GRAMMAR)["generated_text"]
    )


def test_llguidance_is_not_imported_at_startup():
    code = "import sys, handlers.base; sys.exit('llguidance' in sys.modules)"
    run_python("-c", code)
