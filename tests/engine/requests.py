"""A mix of requests that covers every decoding strategy."""

import random
from concurrent.futures import ThreadPoolExecutor

from tests.reference import generate_response, get_token_ids
from tests.tiny.common import CORPUS

WORDS = " ".join(CORPUS).split()
PARAMETER_SETS = [
    {},
    {"do_sample": True, "temperature": 0.9, "top_p": 0.9, "seed": 1},
    {"do_sample": True, "temperature": 1.2, "top_k": 20, "seed": 2, "n": 3},
    {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2},
    {"num_beams": 3},
    {"choices": ["a red cat", "a red dog", "no"]},
    {"grammar": {"type": "regex", "value": "The answer is (yes|no), since [a-z]{8} is there"}},
    {"top_n_tokens": 2, "frequency_penalty": 0.5},
]


def make_requests(count):
    rng = random.Random(0)
    return [
        (
            "You are a helpful assistant. " + " ".join(rng.choices(WORDS, k=rng.randint(1, 12))),
            {"max_new_tokens": 24} | PARAMETER_SETS[index % len(PARAMETER_SETS)],
        )
        for index in range(count)
    ]


def generate_token_ids(handler, request):
    prompt, parameters = request
    response = generate_response(handler, prompt, **parameters)
    return [get_token_ids(sample) for sample in response.get("samples", [response])]


def run_concurrently(function, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))
