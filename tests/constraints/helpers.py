"""Helpers for the constraint tests."""

import re

from tests.reference import generate_response

CHAT = [{"role": "user", "content": "Answer."}]


def stream_text(handler, inputs=CHAT, **parameters):
    """Return the concatenated token texts of a streaming request."""
    events = handler.stream({"inputs": inputs, "parameters": parameters})
    return "".join(event["token"]["text"] for event in events)


def sample_completions(handler, num_samples=8, inputs=CHAT, **parameters):
    """Return `(text, finish_reason)` for seeded, high-temperature samples."""
    defaults = {"do_sample": True, "temperature": 3.0, "seed": 0, "max_new_tokens": None}
    samples = generate_response(handler, inputs, n=num_samples, **defaults | parameters)["samples"]
    return [(sample["generated_text"], sample["details"]["finish_reason"]) for sample in samples]


def is_word_sequence(text, words):
    """Return whether `text` is one or more entries of `words`, separated by single spaces."""
    word_pattern = "|".join(map(re.escape, words))
    return bool(re.fullmatch(f"(?:{word_pattern})(?: (?:{word_pattern}))*", text))
