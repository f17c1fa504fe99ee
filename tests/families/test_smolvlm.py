from contextlib import closing

import pytest
import torch
import transformers

from handlers.base import BaseHandler
from handlers.families import EndpointHandler
from handlers.layers.backends import vision_attention
from tests import reference
from tests.conftest import TINY_SETTINGS
from tests.families.scripted import run_encoder, set_cpu_batch_limits
from tests.tiny import common, smolvlm
from tests.tiny.common import make_image, make_image_part, make_user_message, make_video_part

SIZES = [(200, 90), (41, 333), (64, 64), (97, 95), (7, 5), (400, 9)]


@pytest.fixture(scope="module")
def checkpoint_directory(tiny_checkpoint):
    return str(tiny_checkpoint("smolvlm")[0])


@pytest.fixture(scope="module")
def model(checkpoint_directory):
    return reference.load_reference_model(
        transformers.Idefics3ForConditionalGeneration, checkpoint_directory
    )


def to_content_part(image):
    return {"type": "image", "image": image}


@pytest.mark.parametrize("split", [True, False])
@pytest.mark.parametrize("size", SIZES, ids=str)
def test_single_image_matches_transformers(tiny_handler, checkpoint_directory, model, size, split):
    image = make_image(*size)
    messages = [make_user_message(to_content_part(image), "What is this?")]
    response = reference.generate_response(
        tiny_handler("smolvlm"), messages, do_image_splitting=split
    )
    inputs = reference.build_idefics3_inputs(
        checkpoint_directory, messages, [image], 4, do_image_splitting=split
    )
    reference.assert_equals_generate(response, model, inputs)


def test_interleaved_multi_turn_images_match_transformers(
    tiny_handler, checkpoint_directory, model
):
    images = [make_image(*size, seed=1) for size in SIZES[:3]]
    messages = [
        make_user_message(
            "Compare ", to_content_part(images[0]), " with ", to_content_part(images[1])
        ),
        make_user_message("A cat.") | {"role": "assistant"},
        make_user_message(to_content_part(images[2]), "And this?"),
    ]
    response = reference.generate_response(tiny_handler("smolvlm"), messages)
    inputs = reference.build_idefics3_inputs(checkpoint_directory, messages, images, 4)
    reference.assert_equals_generate(response, model, inputs)


def test_tile_size_not_divisible_by_patch_size_matches_transformers(tmp_path):
    vision = smolvlm.TINY_VISION | {"image_size": 38, "patch_size": 6}
    shapes = smolvlm.write_configs(
        tmp_path, vision, {}, common.NUM_BASE_TOKENS, scale_factor=3, longest_edge=76
    )
    common.write_weights(tmp_path, common.make_random_tensors(shapes))
    image = make_image(90, 70)
    messages = [make_user_message(to_content_part(image), "What is this?")]
    with closing(EndpointHandler(tmp_path, **TINY_SETTINGS)) as handler:
        response = reference.generate_response(handler, messages)
    model = reference.load_reference_model(transformers.Idefics3ForConditionalGeneration, tmp_path)
    inputs = reference.build_idefics3_inputs(tmp_path, messages, [image], 4)
    reference.assert_equals_generate(response, model, inputs)


def test_tile_embeddings_are_independent_of_batch_size(tiny_handler, monkeypatch):
    handler = tiny_handler("smolvlm")
    tiles = handler.preprocess_image(make_image(90, 90), True).inputs

    def encode_tiles(batch_size):
        num_patches = batch_size * handler.vision_encoder.num_tile_patches
        set_cpu_batch_limits(monkeypatch, encoder_batch_patches=num_patches)
        return run_encoder(handler.encode_image(tiles))[0]

    torch.testing.assert_close(encode_tiles(3), encode_tiles(len(tiles)))


def test_default_encode_media_calls_encode_image_for_each_image(tiny_handler):
    handler = tiny_handler("smolvlm")
    images = [
        handler.preprocess_image(make_image(*size, seed), True).inputs
        for seed, size in enumerate(SIZES[:3])
    ]
    expected = torch.cat([run_encoder(handler.encode_image(image))[0] for image in images])
    embeddings, _ = run_encoder(BaseHandler.encode_media(handler, [images[:2], images[2:]]))
    assert torch.equal(embeddings, expected)


def test_video_frames_are_split_only_on_request(tiny_handler):
    def count_prompt_tokens(media, **parameters):
        response = reference.generate_response(
            tiny_handler("smolvlm"), [make_user_message(media)], num_frames=1, **parameters
        )
        return response["details"]["prompt_tokens"]

    unsplit_length = count_prompt_tokens(make_image_part(), do_image_splitting=False)
    split_length = count_prompt_tokens(make_image_part())
    assert unsplit_length < split_length
    assert count_prompt_tokens(make_video_part()) == unsplit_length
    assert count_prompt_tokens(make_video_part(), do_image_splitting=True) == split_length


def test_eager_attention_matches_sdpa(monkeypatch):
    monkeypatch.setattr(vision_attention, "MAX_SCORES", 7 * 30)
    query, key, value = torch.randn(3, 2, 30, 4, 8, generator=torch.Generator().manual_seed(0))
    expected = vision_attention.compute_attention(query, key, value)
    torch.testing.assert_close(
        vision_attention.compute_eager_attention(query, key, value), expected
    )
    torch.testing.assert_close(
        vision_attention.compute_eager_attention(query[:, :9], key, value), expected[:, :9]
    )
