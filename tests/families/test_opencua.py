import pytest
import torch
import transformers
from torch.nn import functional
from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl

from handlers import RequestError
from handlers.checkpoint import Weights
from handlers.families.opencua.resizing import PixelRange, smart_resize
from handlers.layers.backends.device import DeviceConfig
from handlers.models.vision.qwen2_5_vl import load_qwen2_5_vl_encoder
from tests.families.scripted import force_completion, run_encoder, set_cpu_batch_limits
from tests.reference import are_outputs_close, generate_response
from tests.tiny import common, opencua
from tests.tiny.common import make_image_part, make_user_message, make_video_part


@pytest.fixture
def handler(tiny_handler):
    return tiny_handler("opencua")


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    """A loader of our encoder by dtype, and transformers' encoder with the same weights."""
    directory = tmp_path_factory.mktemp("encoder")
    tensors = common.make_random_tensors(opencua.get_vision_shapes(opencua.TINY_VISION))
    common.write_weights(directory, tensors)
    config = transformers.Qwen2_5_VLConfig(vision_config=dict(opencua.TINY_VISION)).vision_config
    reference = modeling_qwen2_5_vl.Qwen2_5_VisionTransformerPretrainedModel(config).eval()
    reference.load_state_dict(tensors)

    def load_encoder(dtype):
        weights = Weights.open([directory / "model.safetensors"])
        return load_qwen2_5_vl_encoder(
            opencua.TINY_VISION, weights, DeviceConfig(torch.device("cpu"), dtype)
        )

    return load_encoder, reference


def count_prompt_tokens(handler, *parts, **parameters):
    response = generate_response(
        handler, [make_user_message(*parts)], max_new_tokens=1, **parameters
    )
    return response["details"]["prompt_tokens"]


def count_image_tokens(handler, part, **parameters):
    template_length = count_prompt_tokens(handler, make_image_part(56, 56)) - 4
    return count_prompt_tokens(handler, part, **parameters) - template_length


@pytest.mark.parametrize("chunk_rows", [1024, 50], ids=["unchunked", "chunked"])
@pytest.mark.parametrize(("rows", "columns"), [(2, 2), (8, 16), (6, 20), (18, 8), (22, 26)])
def test_encoder_matches_transformers(encoders, rows, columns, chunk_rows, monkeypatch):
    set_cpu_batch_limits(monkeypatch, encoder_chunk_rows=chunk_rows)
    load_encoder, reference = encoders
    pixels = torch.randn(3, rows * 14, columns * 14, generator=torch.Generator().manual_seed(0))
    patches = pixels.expand(2, -1, -1, -1).view(2, 3, rows // 2, 2, 14, columns // 2, 2, 14)
    patches = patches.permute(2, 5, 3, 6, 1, 0, 4, 7).reshape(rows * columns, -1)
    with torch.inference_mode():
        output = reference(patches, torch.tensor([[1, rows, columns]]))
    expected = getattr(output, "pooler_output", output)
    for dtype, tolerance in {torch.float32: 1e-4, torch.float16: 0.02}.items():
        embeddings, _ = run_encoder(load_encoder(dtype)([pixels[None]]))
        torch.testing.assert_close(embeddings.float(), expected, atol=tolerance, rtol=0)


def test_4k_screenshot_uses_no_mask_and_yields_within_layers(monkeypatch):
    calls = []

    def record_attention(query, key, value):  # has no `attn_mask` parameter
        calls.append(tuple(query.shape))
        return torch.empty_like(query)

    monkeypatch.setattr(functional, "scaled_dot_product_attention", record_attention)
    config = opencua.REAL_VISION | {"depth": 2, "fullatt_block_indexes": [1]}
    device_config = DeviceConfig(torch.device("meta"), torch.bfloat16)
    encoder = load_qwen2_5_vl_encoder(
        config, Weights.from_shapes(opencua.get_vision_shapes(config)), device_config
    )
    embeddings, num_yields = run_encoder(encoder([torch.empty(1, 3, 2156, 3836, device="meta")]))
    assert embeddings.shape == (10_549, 3584)
    # Five operations of six chunks, one yield per layer, and two chunks in the merger.
    assert num_yields == 5 * 5 + 2 + 1
    windows = [(19 * 34, 16, 64, 80), (19, 16, 16, 80), (34, 16, 16, 80), (1, 16, 4, 80)]
    assert calls == [*windows, *[(1, 16, 8192, 80)] * 5, (1, 16, 1236, 80)]


@pytest.mark.parametrize(
    ("size", "resized"),
    [
        ((1, 1), (56, 56)),
        ((26, 28), (56, 84)),
        ((37, 23), (84, 56)),
        ((70, 126), (56, 112)),
        ((1366, 768), (1372, 756)),
        ((1920, 1080), (1932, 1092)),
        ((3840, 2160), (3836, 2156)),
        ((5120, 2880), (4760, 2688)),
    ],
)
def test_smart_resize(size, resized):
    assert smart_resize(size, 28, PixelRange()) == resized


def test_request_overrides_the_pixel_range(handler):
    part = make_image_part(280, 140)
    assert count_image_tokens(handler, part) == 50
    assert count_image_tokens(handler, part, max_pixels=9 * 784) == 8
    assert count_image_tokens(handler, part, min_pixels=190 * 784) == 200
    assert count_image_tokens(handler, part, max_pixels=1) == 1


def test_pixel_range_is_read_from_both_config_formats():
    assert PixelRange.from_config({"min_pixels": 5, "max_pixels": 9}) == PixelRange(5, 9)
    newer_format = {"size": {"shortest_edge": 5, "longest_edge": 9}}
    assert PixelRange.from_config(newer_format) == PixelRange(5, 9)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"max_pixels": 10**9}, "max_pixels: .* 12845056"),
        ({"min_pixels": 10**9}, "min_pixels: .*12845056"),
        ({"min_pixels": 5000, "max_pixels": 4000}, "min_pixels: .*4000"),
        ({"max_pixels": 0}, "max_pixels"),
        ({"min_pixels": True}, "min_pixels"),
        ({"enable_thinking": True}, "enable_thinking"),
    ],
)
def test_invalid_parameters_are_rejected_by_name(handler, parameters, message):
    with pytest.raises(RequestError, match=message):
        handler.parse_request({"inputs": "Hi", "parameters": parameters})


def test_extreme_aspect_ratio_is_rejected_with_the_field_path(handler):
    generate_response(handler, [make_user_message(make_image_part(200, 1))], max_new_tokens=1)
    with pytest.raises(RequestError, match=r"inputs\[0\]\.content\[1\].*201x1.* 200 times"):
        generate_response(handler, [make_user_message("Look:", make_image_part(201, 1))])


def test_actions_use_original_pixels_of_the_last_screenshot(handler):
    text = "## Action:\nOpen it!\n```python\npyautogui.click(x=56, y=14)\n```"
    inputs = [make_user_message(make_image_part(64, 48), make_image_part(400, 200))]
    actions = [{"name": "click", "arguments": {"x": 200, "y": 50}}]
    for _ in ("layout cache miss", "layout cache hit"):
        response = force_completion(handler, text, inputs, max_pixels=9 * 784)  # resized to 112x56
        assert response == {"generated_text": text, "actions": actions}
    events = force_completion(handler, text, inputs, stream=True, max_pixels=9 * 784)
    assert "".join(event["token"]["text"] for event in events) == text
    assert events[-1]["actions"] == actions
    assert force_completion(handler, "Hello!", inputs) == {"generated_text": "Hello!"}


def test_token_id_0_is_text_and_not_padding(handler):
    assert handler.tokenizer.encode("!") == [0]
    shorter, longer = (
        generate_response(handler, [make_user_message("!", make_image_part(), "Go " + "!" * n)])
        for n in (1, 2)
    )
    assert longer["details"]["prompt_tokens"] == shorter["details"]["prompt_tokens"] + 1
    assert not are_outputs_close(shorter, longer)
    response = generate_response(
        handler, [make_user_message("Shout")], logit_bias={0: 100}, max_new_tokens=3
    )
    assert response["generated_text"] == "!!!"


def test_video_has_the_prompt_length_of_its_frames(handler):
    video_length = count_prompt_tokens(handler, make_video_part(), num_frames=3)
    assert video_length == count_prompt_tokens(handler, *[make_image_part()] * 3)


def test_default_is_512_greedy_tokens(handler):
    parameters = handler.parse_request({"inputs": "Hi"}).parameters
    assert (parameters.max_new_tokens, parameters.do_sample) == (512, False)
