"""Requests that pass validation run successfully on a model."""

import base64
import math

import pytest
from PIL import Image

from handlers.errors import RequestError
from tests.media.builders import encode_image
from tests.reference import get_logprobs, get_token_ids

PNG = encode_image(Image.new("RGB", (26, 28), "teal"), "PNG")
PNG_BASE64 = base64.b64encode(PNG).decode()
THREE_TOKEN_PARAMETERS = {"max_new_tokens": 3, "min_new_tokens": 3, "details": True}


@pytest.fixture(scope="module")
def handler(tiny_handler):
    return tiny_handler("smolvlm")


def test_all_image_input_formats_generate_the_same_tokens(handler):
    parts = [
        {"type": "image", "image": PNG_BASE64},
        {"type": "text", "text": "Describe this image."},
    ]
    bodies = [
        {"messages": [{"role": "user", "content": parts}]},
        {"inputs": PNG},
        {"inputs": PNG_BASE64},
        {"inputs": {"image": PNG_BASE64, "question": "Describe this image."}},
        {"inputs": PNG_BASE64, "image": PNG_BASE64, "question": "Describe this image."},
    ]
    responses = [handler(body | THREE_TOKEN_PARAMETERS)[0] for body in bodies]
    assert len({tuple(get_token_ids(response)) for response in responses}) == 1
    assert ["answer" in response for response in responses] == [False, False, False, True, True]


@pytest.mark.parametrize("inputs", ["A fine day", PNG_BASE64], ids=["text", "image"])
def test_zero_shot_labels_are_sorted_by_score(handler, inputs):
    first, second = handler({"inputs": inputs, "parameters": {"candidate_labels": ["a", "b"]}})
    assert {first["label"], second["label"]} == {"a", "b"}
    assert first["score"] >= second["score"] == pytest.approx(1 - first["score"], abs=1e-5)


@pytest.mark.parametrize(
    "parameters",
    [
        {"temperature": 1e-300, "repetition_penalty": 0.01, "logit_bias": {"7": 100}},
        {"temperature": 100, "repetition_penalty": 100, "seed": 2**64 - 1, "top_k": 10**30},
        {"do_sample": True, "top_p": 0, "typical_p": 0, "min_p": 1, "top_n_tokens": 20},
        {"frequency_penalty": -2, "presence_penalty": 2, "no_repeat_ngram_size": 2**31 - 1},
        {"num_beams": 16, "length_penalty": -5, "truncate": 1},
    ],
)
def test_boundary_parameter_values_produce_finite_logprobs(handler, parameters):
    [response] = handler(
        {"inputs": "Once upon a time", "parameters": THREE_TOKEN_PARAMETERS | parameters}
    )
    assert [math.isfinite(logprob) for logprob in get_logprobs(response)] == [True] * 3


def test_text_model_rejects_an_image_before_decoding_it(tiny_handler):
    with pytest.raises(RequestError, match=r"^inputs\.image: this model does not support image"):
        tiny_handler("text")({"inputs": {"image": "not even base64", "question": "Why?"}})
