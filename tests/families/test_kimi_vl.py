import json
import shutil
from contextlib import closing

import pytest
import torch
from hypothesis import given
from PIL import Image
from torch.nn import functional

from handlers import RequestError
from handlers.families import EndpointHandler
from handlers.families.kimi_vl.grounding import parse_grounding
from handlers.families.kimi_vl.resizing import Resizer
from handlers.models.vision.moonvit import InterpolatedPositionEmbedding
from handlers.processing.multimodal import PlaceholderLayout
from handlers.request import Parameters
from tests.conftest import TINY_SETTINGS
from tests.families.scripted import (
    build_text_strategy,
    force_completion,
    fuzz,
    parse_in_chunks,
    split_offsets,
)
from tests.reference import are_outputs_close, generate_response
from tests.tiny import common
from tests.tiny.common import make_image_part, make_user_message

PADDING = Resizer(14, (28, 28), 4096, pad=True)
CROPPING = Resizer(14, (28, 28), 4096, pad=False)
HD = (1280, 720)
POINT, BOX = "(x=0.5, y=0.25)", '"bbox_2d": [0.280, 0.500, 0.520, 0.700]'
POINT_PIXELS, BOX_PIXELS = [640, 180], [358, 360, 666, 504]


@pytest.fixture(scope="module")
def handler(tiny_handler):
    return tiny_handler("kimi_vl")


@pytest.mark.parametrize(
    ("size", "grid"),
    [
        ((1, 1), (2, 2)),
        ((451, 300), (22, 34)),
        ((1280, 720), (50, 86)),
        ((1100, 734), (54, 80)),
        ((7140, 125), (10, 510)),
    ],
)
def test_images_are_downscaled_to_the_patch_limit_and_padded(size, grid):
    resized = PADDING.resize_image(Image.new("RGB", size, "white"))
    assert (resized.height / 14, resized.width / 14) == grid
    assert grid[0] * grid[1] <= PADDING.max_patches
    assert resized.getpixel((0, 0)) == (255, 255, 255)
    assert resized.getpixel((resized.width - 1, resized.height - 1)) == (0, 0, 0)


def test_images_are_center_cropped_without_pad_input():
    image = common.make_image(60, 38)
    assert CROPPING.resize_image(image) == image.crop((2, 5, 58, 33))
    with pytest.raises(RequestError, match="at least 28x28"):
        CROPPING.resize_image(common.make_image(60, 27))


def test_oversized_side_is_rejected_with_the_field_path(handler):
    with pytest.raises(RequestError, match=r"inputs\[0\]\.content\[1\].*20x7141.* 7140 pixels"):
        generate_response(handler, [make_user_message("Look:", make_image_part(20, 7141))])


@pytest.mark.parametrize("grid", [(2, 2), (8, 6), (5, 40), (22, 4)])
def test_position_embedding_matches_bicubic_interpolation(grid):
    embedding = InterpolatedPositionEmbedding(8, 6, 5).requires_grad_(False)
    embedding.weight.normal_()
    expected = functional.interpolate(embedding.weight.permute(2, 0, 1)[None], grid, mode="bicubic")
    torch.testing.assert_close(embedding(*grid), expected[0].permute(1, 2, 0), atol=1e-5, rtol=0)


def test_reasoning_is_separated_in_responses_and_streams(handler):
    text = f"◁think▷Two cats at (x=0.1, y=0.1).◁/think▷\nThe dog is at {POINT}."
    inputs = [make_user_message(make_image_part(), make_image_part(200, 100), "Where?")]
    expected = {
        "generated_text": f"The dog is at {POINT}.",
        "reasoning": "Two cats at (x=0.1, y=0.1).",
        "points": [{"label": None, "point": [100, 25]}],
    }
    assert force_completion(handler, text, inputs) == expected
    events = force_completion(handler, text, inputs, stream=True)  # each triangle is three tokens
    assert "".join(event["token"]["text"] for event in events) == expected["generated_text"]
    assert "".join(event.get("reasoning_delta", "") for event in events) == expected["reasoning"]
    assert events[-1].items() >= expected.items()


def test_unterminated_reasoning_leaves_the_content_empty(handler):
    response = force_completion(handler, "◁think▷Let me see", [make_user_message("Hi")])
    assert response == {"generated_text": "", "reasoning": "Let me see"}


def test_points_are_omitted_without_an_image(handler):
    assert force_completion(handler, POINT, [make_user_message("Hi")]) == {"generated_text": POINT}


@pytest.mark.parametrize(("role", "is_stripped"), [("assistant", True), ("user", False)])
def test_reasoning_is_stripped_only_from_assistant_messages(handler, role, is_stripped):
    with_reasoning, without_reasoning = (
        generate_response(
            handler,
            [make_user_message("Hi"), {"role": role, "content": text}, make_user_message("Go on")],
        )
        for text in ("◁think▷Hmm.◁/think▷Hello.", "Hello.")
    )
    assert are_outputs_close(with_reasoning, without_reasoning) == is_stripped


def test_limits_and_sampling_are_read_from_the_checkpoint(tiny_checkpoint, tmp_path):
    directory = shutil.copytree(tiny_checkpoint("kimi_vl")[0], tmp_path / "model")
    common.edit_json(directory, "generation_config.json", do_sample=True, temperature=0.2)
    common.edit_json(directory, "preprocessor_config.json", in_token_limit=16)
    with closing(EndpointHandler(directory, **TINY_SETTINGS)) as handler:
        default = handler.parse_request({"inputs": "Hi"}).parameters
        greedy = handler.parse_request(
            {"inputs": "Hi", "parameters": {"temperature": 0}}
        ).parameters
        assert (default.do_sample, default.temperature, greedy.do_sample) == (True, 0.2, False)
        layout = handler.preprocess_image(common.make_image(224, 224), None).layout
        assert layout.placeholder_lengths == (4,)


@pytest.mark.parametrize(
    ("completion", "boxes", "points"),
    [
        (f"{{{BOX}}}", [(None, BOX_PIXELS)], []),
        (f"pyautogui.click{POINT}, then ( x = 1,y=0 )", [], [POINT_PIXELS, [1280, 0]]),
        (
            f'[{{"label": "a \\"猫\\"", {BOX}}}, {{{BOX}}}, {{{BOX}, "label": "dog"}}, {{"bb',
            [('a "猫"', BOX_PIXELS), (None, BOX_PIXELS), ("dog", BOX_PIXELS)],
            [],
        ),
        ('(x=1.5, y=0.5) (x=10, y=20) (0.5, 0.5) {"bbox_2d": [10, 20, 30, 40]}', [], []),
    ],
)
def test_relative_coordinates_are_converted_to_pixels(completion, boxes, points):
    expected = {
        "boxes": [{"label": label, "box": box} for label, box in boxes],
        "points": [{"label": None, "point": point} for point in points],
    }
    assert parse_grounding(completion, HD) == {
        name: values for name, values in expected.items() if values
    }


@fuzz
@given(
    build_text_strategy(
        "◁think▷", "◁/think▷", "◁", POINT, BOX, '"label": "', '"', "\\ud800", "{", " "
    ),
    split_offsets,
)
def test_output_parser_is_independent_of_chunk_boundaries(handler, text, offsets):
    def parse_text(offsets):
        return parse_in_chunks(
            handler.create_output_parser(Parameters(), [PlaceholderLayout((), (), HD)]),
            text,
            offsets,
        )

    completion, _, fields = expected = parse_text([])
    assert parse_text(offsets) == expected
    assert len(fields.get("points", [])) == completion.count(POINT)
    assert len(fields.get("boxes", [])) == completion.count(BOX)
    assert json.loads(json.dumps(fields, ensure_ascii=False).encode()) == fields


@pytest.mark.parametrize("unit", [" ", "0", "(x=0", '\\"label\\":'])
def test_repetitive_output_is_parsed_in_linear_time(unit):
    """A quadratic search would time out at this length."""
    fields = parse_grounding(f'"label": "(x=0{unit * 100_000}{POINT}', HD)
    assert fields == {"points": [{"label": None, "point": POINT_PIXELS}]}
