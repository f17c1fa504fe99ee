"""multi_token's request body, prompt format and checkpoint validation."""

import shutil
from contextlib import closing

import pytest
import torch
from sentencepiece import SentencePieceProcessor
from starlette.testclient import TestClient

from handlers.errors import CheckpointError, RequestError
from handlers.families import EndpointHandler
from handlers.server import create_app
from tests.families.scripted import run_encoder
from tests.reference import get_token_ids
from tests.tiny.common import (
    edit_json,
    make_image,
    make_image_part,
    make_user_message,
    make_video_part,
    to_data_url,
)
from tests.tiny.multi_token import PEFT_PREFIX

PARAMETERS = {"max_new_tokens": 6, "details": True}
NUM_PATCHES = 16
IMAGE = to_data_url(make_image())
PROJECTOR_NAME = f"{PEFT_PREFIX}vision_clip_lmm_projector"


@pytest.fixture(scope="module")
def handler(tiny_handler):
    return tiny_handler("multi_token")


def make_body(text, **fields):
    return {"messages": [{"role": "user", "content": text}], "parameters": PARAMETERS} | fields


def test_placeholders_match_content_parts_in_order(handler):
    other_image = to_data_url(make_image(seed=1))
    response = handler(make_body("Is <image> like <image>?", images=[IMAGE, other_image]))
    message = make_user_message("Is ", make_image_part(), " like ", make_image_part(seed=1), "?")
    [standard_response] = handler({"inputs": [message], "parameters": PARAMETERS})
    assert response["output"] == standard_response["generated_text"]
    assert get_token_ids(response) == get_token_ids(standard_response)
    assert get_token_ids(response) != get_token_ids(
        handler(make_body("Is <image> like <image>?", images=[other_image, IMAGE]))
    )


@pytest.mark.parametrize("fields", [{}, {"images": []}, {"images": None, "sounds": []}])
def test_text_only_body_returns_only_output(handler, fields):
    response = handler(make_body("Hello", **fields) | {"parameters": {"max_new_tokens": 3}})
    assert list(response) == ["output"]


def test_prompt_segments_are_tokenized_separately(handler):
    encode = SentencePieceProcessor(
        str(handler.base_checkpoint.require_file("tokenizer.model"))
    ).encode
    space_token_id = encode(" ")[0]
    expected = [1, space_token_id, *encode("[INST] See "), -1, -1, *encode(" here [/INST]")]
    assert handler.tokenize_prompt("<s> [INST] See <image><image> here [/INST]") == expected


def test_placeholder_is_plain_text_in_standard_body(handler):
    def count_prompt_tokens(text):
        body = {"inputs": [make_user_message(text)], "parameters": PARAMETERS}
        return handler(body)[0]["details"]["prompt_tokens"]

    encode = handler.tokenizer.encode
    num_added_tokens = len(encode("What is <image>")) - len(encode("What is"))
    assert (
        count_prompt_tokens("What is <image>") == count_prompt_tokens("What is") + num_added_tokens
    )


def test_video_is_encoded_as_frames(handler):
    def count_prompt_tokens(num_frames):
        parameters = PARAMETERS | {"num_frames": num_frames}
        [response] = handler(
            {"inputs": [make_user_message(make_video_part())], "parameters": parameters}
        )
        return response["details"]["prompt_tokens"]

    assert count_prompt_tokens(3) == count_prompt_tokens(1) + 2 * NUM_PATCHES


def test_routes_keep_their_response_formats(handler):
    with TestClient(create_app(handler), base_url="http://localhost") as client:
        body = make_body("<image> What is it?", images=[IMAGE])
        assert client.post("/generate", json=body).json()["output"] == handler(body)["output"]
        chat = {"messages": [{"role": "user", "content": "What is <image>?"}], "max_tokens": 6}
        response = client.post("/v1/chat/completions", json=chat).json()
        assert response["choices"][0]["message"]["content"] == handler(chat)["output"]


def test_family_specific_body_supports_streaming(handler):
    body = make_body("<image> What is it?", images=[IMAGE])
    streamed = "".join(event["token"]["text"] for event in handler.stream(body))
    assert streamed == handler(body)["output"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            make_body("<image> <image>", images=[IMAGE]),
            "images: has length 1, but the messages contain 2",
        ),
        (make_body("Hi", images=[IMAGE]), "images: has length 1, but the messages contain 0"),
        (make_body("<image>", images=[]), "images: has length 0"),
        (make_body("<image>", images=IMAGE), "images: expected a list"),
        (make_body("<image>", images=[3]), r"images\[0\]: expected a URL"),
        (make_body("<image><image>", images=[IMAGE, "cat.png"]), r"images\[1\]: .*never read"),
        (make_body("<sound>", sounds=[IMAGE]), "sounds: not supported by this model; use `images`"),
        (make_body(["<image>"], images=[IMAGE]), r"messages\[0\].content: expected a string"),
        ({"messages": ["<image>"], "images": [IMAGE]}, r"messages\[0\]: expected an object"),
        (make_body("<image>" * 601, images=[IMAGE] * 601), "max_media_items"),
        (
            {"messages": [{"role": "assistant", "content": "<image>"}], "images": [IMAGE]},
            r"images\[0\]: .* only in user and system messages",
        ),
    ],
)
def test_invalid_body_is_rejected(handler, body, message):
    with pytest.raises(RequestError, match=message):
        handler(body)


@pytest.fixture
def checkpoint_copy(tiny_checkpoint, tmp_path):
    checkpoint_directory, settings = tiny_checkpoint("multi_token")
    shutil.copytree(checkpoint_directory, tmp_path, dirs_exist_ok=True)
    return tmp_path, settings | {"kv_cache_tokens": 1024}


def test_base_model_defaults_to_adapter_config(checkpoint_copy, handler):
    checkpoint_directory, settings = checkpoint_copy
    edit_json(
        checkpoint_directory,
        "adapter_config.json",
        base_model_name_or_path=settings.pop("base_model"),
    )
    with closing(
        EndpointHandler(checkpoint_directory, dtype="float32", **settings)
    ) as loaded_handler:
        assert get_token_ids(loaded_handler(make_body("Hello"))) == get_token_ids(
            handler(make_body("Hello"))
        )


def test_encoder_and_projector_run_in_float32(tiny_handler, handler):
    def compute_embeddings(handler):
        inputs = handler.preprocess_image(make_image(), None).inputs
        return run_encoder(handler.encode_media([[inputs]]))[0]

    assert torch.equal(
        compute_embeddings(tiny_handler("multi_token", dtype="bfloat16")),
        compute_embeddings(handler),
    )


@pytest.mark.parametrize(
    ("builder_name", "message"),
    [
        ("imagebind", "ImageBind"),
        ("audio_descript", "DAC"),
        ("smell", "smell is unknown"),
        ("audio_whisper", "has model_type clip, but this adapter requires whisper"),
    ],
)
def test_unsupported_builder_is_rejected(checkpoint_copy, builder_name, message):
    checkpoint_directory, settings = checkpoint_copy
    edit_json(checkpoint_directory, "config.json", modality_builder=builder_name)
    with pytest.raises(CheckpointError, match=message):
        EndpointHandler(checkpoint_directory, **settings)


@pytest.mark.parametrize(
    ("file_name", "message"),
    [("adapter_model.bin", "no LoRA weights"), ("non_lora_trainables.bin", "no non_lora")],
)
def test_missing_adapter_file_is_reported(checkpoint_copy, file_name, message):
    checkpoint_directory, settings = checkpoint_copy
    (checkpoint_directory / file_name).unlink()
    with pytest.raises(CheckpointError, match=message):
        EndpointHandler(checkpoint_directory, **settings)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"2.weight": None, "2.bias": None}, "2.weight is missing"),
        ({"4.bias": torch.zeros(64)}, "unexpected tensors .*4.bias"),
        ({"0.weight": torch.zeros(64, 31)}, r"0.weight has shape \[64, 31\]"),
        ({"2.weight": torch.zeros(8, 64), "2.bias": torch.zeros(8)}, "output size is 8"),
    ],
)
def test_mismatched_projector_is_rejected(checkpoint_copy, overrides, message):
    checkpoint_directory, settings = checkpoint_copy
    path = checkpoint_directory / "non_lora_trainables.bin"
    tensors = torch.load(path, weights_only=True)
    tensors |= {f"{PROJECTOR_NAME}.{name}": tensor for name, tensor in overrides.items()}
    torch.save({name: tensor for name, tensor in tensors.items() if tensor is not None}, path)
    with pytest.raises(CheckpointError, match=message):
        EndpointHandler(checkpoint_directory, **settings)
