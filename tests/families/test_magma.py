import io
import shutil
from contextlib import closing

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.nn import functional

from handlers import RequestError
from handlers.checkpoint import Checkpoint
from handlers.errors import CheckpointError
from handlers.families.magma import EndpointHandler
from handlers.families.magma.image_processing import select_grid, tile_image
from handlers.layers.backends.device import DeviceConfig
from handlers.models.vision.convnext import ConvNeXtEncoder
from handlers.models.vision.pixels import Normalizer, to_tensor
from tests.families.scripted import force_completion, run_encoder, set_cpu_batch_limits
from tests.reference import are_outputs_close, generate_response
from tests.tiny.common import (
    NUM_BASE_TOKENS,
    make_image,
    make_image_part,
    make_user_message,
    make_video_part,
    to_data_url,
)
from tests.tiny.magma import TRUNK_PREFIX

CPU = DeviceConfig(torch.device("cpu"), torch.float32)


@pytest.fixture
def handler(tiny_handler):
    return tiny_handler("magma")


@pytest.fixture
def checkpoint(tiny_checkpoint):
    return Checkpoint(tiny_checkpoint("magma")[0])


def load_encoder(checkpoint, weights=None, **vision_config):
    config = checkpoint.config | {"vision_config": vision_config}
    preprocessor_config = checkpoint.read_json("preprocessor_config.json")
    return ConvNeXtEncoder(config, preprocessor_config, weights or checkpoint.open_weights(), CPU)


@pytest.mark.parametrize(
    ("size", "grid"),
    [
        ((1, 1), (1, 1)),
        ((512, 512), (1, 1)),
        ((513, 512), (1, 2)),
        ((300, 915), (2, 1)),
        ((1500, 420), (1, 3)),
        ((4000, 500), (1, 4)),
        ((1920, 1080), (2, 2)),
    ],
)
def test_grid_maximizes_resolution_with_fewest_crops(size, grid):
    assert select_grid(size, 512, 4) == grid


@pytest.mark.parametrize("size", [(100, 90), (700, 500)], ids=["uint8", "resized_float32"])
@pytest.mark.parametrize("strategy", ["crop", "global"])
def test_encoder_matches_reference_implementation(checkpoint, size, strategy):
    encoder, image = load_encoder(checkpoint, img_anyres_strategy=strategy), make_image(*size)
    trunk, projector = encoder.trunk.forward_features, encoder.projector
    pixels = Normalizer()(to_tensor(image), CPU.device)[None]
    pixels = functional.interpolate(pixels, (128, 128), mode="bilinear")
    crop_size = 64 if strategy == "crop" else 128
    row_maps = [
        torch.cat([trunk(crop) for crop in row.split(crop_size, 3)], 3)
        for row in pixels.split(crop_size, 2)
    ]
    feature_map = projector.proj(torch.cat(row_maps, 2)[0].permute(1, 2, 0))
    expected = torch.cat(
        [part for row in feature_map for part in (row, projector.row_seperator[0])]
    )
    torch.testing.assert_close(
        run_encoder(encoder.encode([tile_image(image, 64, 4)]))[0], expected, atol=1e-4, rtol=0
    )


def record_batch_sizes(encoder):
    batch_sizes = []
    encoder.trunk.stem.register_forward_pre_hook(lambda _, args: batch_sizes.append(len(args[0])))
    return batch_sizes


@pytest.mark.parametrize(
    ("strategy", "max_patches", "expected_batch_sizes"),
    [
        ("crop", 1024, [8, 5]),  # limited by MAX_BATCH_CROPS
        ("crop", 80, [5, 5, 3]),  # limited by `encoder_batch_patches`; a crop counts as 16
        ("global", 1024, [2, 2, 1]),  # equal grids are not adjacent in the batch
    ],
)
def test_mixed_batch_matches_separate_items_in_fewer_passes(
    handler, checkpoint, monkeypatch, strategy, max_patches, expected_batch_sizes
):
    set_cpu_batch_limits(monkeypatch, encoder_batch_patches=max_patches)
    encoder = load_encoder(checkpoint, img_anyres_strategy=strategy)
    monkeypatch.setattr(handler, "vision_encoder", encoder)
    sizes = [(100, 90), (20, 20), (60, 180), (110, 80), (30, 20)]
    images = [tile_image(make_image(*size, seed), 64, 4) for seed, size in enumerate(sizes)]
    batch_sizes = record_batch_sizes(encoder)
    expected = torch.cat([run_encoder(handler.encode_media([[image]]))[0] for image in images])
    assert len(batch_sizes) == len(images)

    batch_sizes.clear()
    actual, num_yields = run_encoder(handler.encode_media([[image] for image in images]))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    assert len(actual) == sum(map(encoder.count_tokens, images)) == 20 + 6 + 18 + 20 + 6
    assert batch_sizes == expected_batch_sizes
    assert num_yields == len(batch_sizes) * 5  # once per ConvNeXt block


def test_full_size_crops_are_not_batched_on_cpu(checkpoint):
    encoder = ConvNeXtEncoder(checkpoint.config, {}, checkpoint.open_weights(), CPU)
    batch_sizes = record_batch_sizes(encoder)
    run_encoder(encoder.encode([tile_image(make_image(600, 100), encoder.crop_size, 4)]))
    assert (encoder.crop_size, batch_sizes) == (512, [1, 1])


def test_loader_renames_layer_scales_and_ignores_clip_head(handler, tiny_checkpoint, tmp_path):
    checkpoint_directory, _ = tiny_checkpoint("magma")
    shutil.copytree(
        checkpoint_directory, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("model*")
    )
    tensors = {
        name.replace(".gamma", ".weight"): tensor
        for shard in checkpoint_directory.glob("*.safetensors")
        for name, tensor in load_file(shard).items()
    }
    for name in ("trunk.head.norm.weight", "trunk.head.norm.bias", "head.proj.weight"):
        tensors[f"vision_tower.clip_vision_model.{name}"] = torch.ones(3)
    save_file(tensors, tmp_path / "model.safetensors")
    messages = [make_user_message(make_image_part(), "What?")]
    with closing(
        EndpointHandler(tmp_path, dtype="float32", kv_cache_tokens=1024)
    ) as loaded_handler:
        assert are_outputs_close(
            generate_response(loaded_handler, messages), generate_response(handler, messages)
        )


@pytest.mark.parametrize("name", ["stages.2.blocks.1.gamma", "stages.2.blocks.1.conv_dw.weight"])
def test_missing_block_tensor_is_named_in_error(checkpoint, name):
    weights = checkpoint.open_weights()
    incomplete_weights = weights.with_renamed_keys(
        lambda key: "unrelated" if key == TRUNK_PREFIX + name else key
    )
    with pytest.raises(CheckpointError, match=f"{name} is missing"):
        load_encoder(checkpoint, incomplete_weights)


def test_unknown_projector_type_is_rejected(checkpoint):
    with pytest.raises(CheckpointError, match="mm_projector_type is 'linear'"):
        load_encoder(checkpoint, mm_projector_type="linear")


def test_single_conversation_returns_object_and_accepts_top_level_parameters(handler):
    messages = [make_user_message("Hello")]
    response = handler(
        {"inputs": messages, "max_new_tokens": 2, "min_new_tokens": 2, "details": True}
    )
    assert response["details"]["generated_tokens"] == 2
    assert len(handler({"inputs": [messages], "max_new_tokens": 1})) == 1
    assert isinstance(handler({"inputs": "Hello", "max_new_tokens": 1}), list)
    defaults = handler.parse_request({"inputs": messages}).parameters
    assert (defaults.max_new_tokens, defaults.do_sample) == (128, False)


def test_prompt_has_two_bos_tokens_and_preserves_part_order(handler):
    request = handler.parse_request(
        {
            "inputs": [
                make_user_message("Before:", make_image_part(), "After: <image>", make_image_part())
            ]
        }
    )
    processed_messages = handler.process_messages(request.conversations[0], request.parameters)
    token_ids = handler.tokenize_prompt(
        handler.render_prompt(processed_messages, request.parameters)
    )
    text = b"".join(handler.tokenizer.token_bytes[token_id] for token_id in token_ids).decode()
    placeholder = "<image_start><image><image_end>"
    assert text.startswith("<|begin_of_text|><|begin_of_text|><|start_header_id|>user")
    assert f"Before:{placeholder}\nAfter: <image>{placeholder}<|eot_id|>" in text
    assert token_ids.count(handler.tokenizer.get_token_id("<image>")) == 2


def test_video_matches_its_frames_sent_as_images(handler):
    part = make_video_part(num_frames=6)
    [source] = handler.parse_request({"inputs": [make_user_message(part)]}).media_sources
    frames = handler.load_media(source).open_video().sample_uniform_frames(3)
    images = [{"type": "image", "image": frame} for frame in frames]
    assert are_outputs_close(
        generate_response(handler, [make_user_message(part, "What?")], num_frames=3),
        generate_response(handler, [make_user_message(*images, "What?")]),
    )


@pytest.mark.parametrize("size", [(1, 1), (26, 28), (1, 5000)])
def test_extreme_image_sizes_are_accepted(handler, size):
    assert generate_response(handler, [make_user_message(make_image_part(*size), "What?")])[
        "details"
    ]["generated_tokens"]


def test_points_use_exif_rotated_size_of_last_image(handler):
    buffer, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = 6
    make_image(400, 200).save(buffer, "JPEG", exif=exif)
    rotated_image = {"type": "image_url", "image_url": {"url": to_data_url(buffer.getvalue())}}
    text = "Coordinate: (0.5, 0.25). Mark: 4"
    assert force_completion(
        handler, text, [make_user_message(make_image_part(), rotated_image, "Where?")]
    ) == {
        "generated_text": text,
        "mark": 4,
        "points": [{"label": None, "mark": 4, "point": [100, 100]}],
    }


def test_robot_action_is_decoded_from_token_ids(handler, monkeypatch):
    token_ids = [NUM_BASE_TOKENS - 1 - edge for edge in (0, 127, 254, 255, 0, 0, 0)]
    monkeypatch.setattr(handler.tokenizer, "encode_plain", lambda text: token_ids)
    messages = [make_user_message(make_image_part(), "What action should the robot take to wave?")]
    max_value = 254 / 255
    action = force_completion(handler, "", messages)["robot_action"]
    assert action[:4] == pytest.approx([-max_value, 0, max_value, max_value])
    stats = {"q01": [2] * 7, "q99": [4] * 7, "mean": "ignored"}
    action = force_completion(handler, "", messages, action_stats=stats)["robot_action"]
    assert action[1] == pytest.approx(3)


@pytest.mark.parametrize(
    "stats",
    [[], {"q01": [0] * 7}, {"q01": [0] * 6, "q99": [1] * 7}, {"q01": [0] * 7, "q99": ["nan"] * 7}],
)
def test_invalid_action_stats_are_rejected(handler, stats):
    with pytest.raises(RequestError, match=r"^action_stats"):
        handler({"inputs": [make_user_message("Go")], "parameters": {"action_stats": stats}})
