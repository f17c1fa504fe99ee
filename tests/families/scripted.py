"""Helpers that script a family's output, since random weights generate nothing parseable."""

from dataclasses import replace
from itertools import pairwise
from unittest.mock import patch

import torch
from hypothesis import settings
from hypothesis import strategies as st

from handlers.layers.backends import device

fuzz = settings(max_examples=100, derandomize=True, deadline=None, database=None)
split_offsets = st.lists(st.integers(0, 200), max_size=20)


def build_text_strategy(*fragments):
    """Return a strategy for strings that mostly consist of `fragments`, in any order."""
    return st.lists(st.sampled_from(fragments) | st.text(max_size=2), max_size=16).map("".join)


def force_completion(handler, text, inputs, *, stream=False, **parameters):
    """Force the model to generate `text`. Return the response, or the events if `stream`."""
    add_request, token_ids = handler.engine.add_request, tuple(handler.tokenizer.encode_plain(text))

    def add_forced_request(prompt, options, *args, **kwargs):
        return add_request(prompt, replace(options, choices=(token_ids,)), *args, **kwargs)

    body = {"inputs": inputs, "parameters": parameters}
    with patch.object(handler.engine, "add_request", add_forced_request):
        response = list(handler.stream(body)) if stream else handler(body)
    return response if stream or isinstance(response, dict) else response[0]


def parse_in_chunks(parser, text, offsets=(), token_ids=()):
    """Feed `text` to `parser`, split at `offsets`. Return the content, reasoning and fields."""
    boundaries = [0, *sorted(offsets), None]
    deltas = [
        parser.parse_delta(text[start:end], final=end is None)
        for start, end in pairwise(boundaries)
    ]
    content = "".join(delta.text for delta in deltas)
    reasoning = "".join(delta.reasoning for delta in deltas)
    return content, reasoning, parser.extract_fields(list(token_ids))


@torch.inference_mode()
def run_encoder(generator):
    """Run `generator` to completion. Return its embeddings and the number of yields."""
    num_yields = 0
    while True:
        try:
            next(generator)
        except StopIteration as stop:
            return stop.value, num_yields
        num_yields += 1


def set_cpu_batch_limits(monkeypatch, **limits):
    """Override fields of the CPU's `BatchLimits` for one test."""
    monkeypatch.setattr(device, "CPU_LIMITS", replace(device.CPU_LIMITS, **limits))
