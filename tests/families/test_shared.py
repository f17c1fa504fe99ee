import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from handlers.families.shared.content_parts import build_chat_messages
from handlers.families.shared.coordinates import to_pixels
from handlers.families.shared.reasoning import ReasoningParser, strip_reasoning
from handlers.models.vision.batching import batch_by_total_size
from handlers.models.vision.grid import apply_rotary_emb, compute_2d_rope, partition_windows
from handlers.models.vision.pixels import Normalizer, patchify_image, to_tensor
from handlers.processing.multimodal import ProcessedMessage
from handlers.processing.output_parser import TrimmingParser
from tests.families.scripted import build_text_strategy, fuzz, parse_in_chunks, split_offsets
from tests.tiny.common import make_image

START_TOKEN, END_TOKEN = "<think>", "</think>"


def parse_reasoning(text, starts_in_reasoning=False, offsets=()):
    parser = ReasoningParser(TrimmingParser(), START_TOKEN, END_TOKEN, starts_in_reasoning)
    return parse_in_chunks(parser, text, offsets)[:2]


@pytest.mark.parametrize(
    ("text", "starts_in_reasoning", "content", "reasoning"),
    [
        (" <think>\nHmm.\n</think>\n\nYes. ", False, "Yes.", "Hmm."),
        ("Hmm.</think>Yes.", True, "Yes.", "Hmm."),
        ("<think>Out of tokens </thi", False, "", "Out of tokens </thi"),
        ("<thi", False, "<thi", ""),
        ("The tag <think> opens it.", False, "The tag <think> opens it.", ""),
        ("<think></think>Close with </think>.", False, "Close with </think>.", ""),
    ],
)
def test_reasoning_is_separated_from_content(text, starts_in_reasoning, content, reasoning):
    assert parse_reasoning(text, starts_in_reasoning) == (content, reasoning)
    assert parse_reasoning(text, starts_in_reasoning, range(len(text))) == (content, reasoning)


@fuzz
@given(
    build_text_strategy(START_TOKEN, END_TOKEN, "<", "</th", "ink>", " ", "\n", "a"),
    st.booleans(),
    split_offsets,
)
def test_reasoning_parser_is_independent_of_chunk_boundaries(text, starts_in_reasoning, offsets):
    remainder = text if starts_in_reasoning else text.lstrip().removeprefix(START_TOKEN)
    has_reasoning = starts_in_reasoning or text.lstrip().startswith(START_TOKEN)
    reasoning, _, content = remainder.partition(END_TOKEN) if has_reasoning else ("", "", text)
    assert parse_reasoning(text, starts_in_reasoning, offsets) == (
        content.strip(),
        reasoning.strip(),
    )


def test_only_a_partial_end_token_is_buffered():
    parser = ReasoningParser(TrimmingParser(), START_TOKEN, END_TOKEN)
    assert parser.parse_delta("<think>One </th", final=False).reasoning == "One"
    assert parser.parse_delta("at> two</think>Three", final=False).text == "Three"


def test_strip_reasoning_keeps_the_text_after_the_last_end_token():
    assert strip_reasoning("<think>a</think>b</think>\n\nc ", END_TOKEN) == "c "
    assert strip_reasoning(" plain", END_TOKEN) == " plain"


def test_coordinates_are_mapped_without_float_error():
    assert to_pixels([100, 200, 500, 800], 1000, (451, 300)) == [45, 60, 225, 240]
    assert to_pixels([0.29, 0.999], 1, (100, 100)) == [29, 99]
    assert to_pixels([0.29, 0.999], 1, (100, 100), round) == [29, 100]
    assert to_pixels([1443, 343], (1932, 1092), (1920, 1080)) == [1434, 339]


def test_pixels_are_normalized_per_channel():
    image = make_image(5, 3)
    normalize = Normalizer.from_config({"image_mean": [0.1, 0.2, 0.3], "image_std": [1, 2, 4]})
    pixels = normalize(to_tensor(image), torch.device("cpu"))
    red, green, blue = (value / 255 for value in image.getpixel((4, 1)))
    assert pixels.shape == (3, 3, 5)
    expected = [red - 0.1, (green - 0.2) / 2, (blue - 0.3) / 4]
    assert pixels[:, 1, 4].tolist() == pytest.approx(expected, abs=1e-6)


def test_linear_patch_embedding_matches_convolution():
    pixels, kernel = torch.randn(2, 3, 8, 12), torch.randn(5, 3, 4, 4)
    expected = functional.conv2d(pixels, kernel, stride=4).permute(0, 2, 3, 1)
    actual = patchify_image(pixels, 4) @ kernel.flatten(1).T
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ([], []),
        ([4, 6, 1], [[4, 6], [1]]),
        ([11, 2, 3, 12, 12, 1], [[11], [2, 3], [12], [12], [1]]),
    ],
)
def test_batches_stay_within_the_limit_unless_one_item_exceeds_it(sizes, expected):
    assert [sizes[batch] for batch in batch_by_total_size(sizes, 10)] == expected


def test_empty_message_gets_an_empty_text_part():
    expected = [{"role": "user", "content": [{"type": "text", "text": ""}]}]
    assert build_chat_messages([ProcessedMessage("user", ())]) == expected


def test_windows_are_partitioned_in_row_major_order():
    windows = partition_windows(torch.arange(16).view(4, 4), 2, 2)
    assert windows.tolist() == [[0, 1, 4, 5], [2, 3, 6, 7], [8, 9, 12, 13], [10, 11, 14, 15]]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 4e-3)])
def test_rope_rotates_by_column_then_row_with_float32_angles(dtype, tolerance):
    x = torch.tensor([1.0, 0.0] * 4, dtype=dtype).repeat(3 * 400, 1, 1)
    rotated = apply_rotary_emb(x, compute_2d_rope(3, 400, 8, x.device))
    angles = torch.tensor([399, 2, 399 / 100, 2 / 100])  # the last patch
    expected = torch.stack([angles.cos(), angles.sin()], dim=-1).flatten()
    torch.testing.assert_close(rotated[-1, 0].float(), expected, atol=tolerance, rtol=0)
    assert x[-1, 0].tolist() == [1, 0] * 4
