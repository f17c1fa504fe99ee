import re

import pytest
from hypothesis import given

from handlers.families.minicpm.demo import ReasoningFormatter
from handlers.families.minicpm.grounding import GROUNDING_TAGS, GroundingParser
from handlers.families.shared.reasoning import ReasoningParser
from tests.families.scripted import build_text_strategy, fuzz, parse_in_chunks, split_offsets

IMAGE_SIZE = (1000, 1000)
BOX = "<box>1 2 3 4</box>"


def create_parser(in_reasoning=False):
    return ReasoningParser(GroundingParser(IMAGE_SIZE), "<think>", "</think>", in_reasoning)


@pytest.mark.parametrize(
    ("completion", "text", "labels"),
    [
        (f"A cat {BOX} sits by a dog {BOX}.", "A cat sits by a dog.", [None, None]),
        (f"<ref>cat</ref>{BOX}<ref>dog</ref>{BOX}", "cat dog", ["cat", "dog"]),
        (f"<ref>cats</ref>{BOX}, {BOX} and a dog{BOX}", "cats, and a dog", ["cats", "cats", None]),
        (f"The <ref>red car</ref> is at {BOX}!", "The red car is at!", ["red car"]),
        (f"one {BOX}\n  two", "one\n  two", [None]),
        (BOX, "", [None]),
        ("</think>\n\nYes.", "Yes.", []),
        ("A <box>cardboard one</box>", "A cardboard one", []),
        ("<box>1 2 3</box>", "1 2 3", []),
        ("Cut short at <box>1 2 3", "Cut short at 1 2 3", []),
        ("<quad>1 2 3 4 5 6 7 8</quad>", "1 2 3 4 5 6 7 8", []),
        ("1 < 2, and <b>bold</b> <bo", "1 < 2, and <b>bold</b> <bo", []),
        (f'[{{"name": "cat", "at": "{BOX}"}}]', '[{"name": "cat", "at": ""}]', ["cat"]),
        ('[{"box": "1 2 3 4", "name": "cat"}]', '[{"box": "1 2 3 4", "name": "cat"}]', ["cat"]),
        ('{"phone": "1 2 3 4"}', '{"phone": "1 2 3 4"}', []),
    ],
)
def test_boxes_are_removed_and_other_text_is_kept(completion, text, labels):
    boxes = {"boxes": [{"label": label, "box": [1, 2, 3, 4]} for label in labels]} if labels else {}
    assert (
        parse_in_chunks(create_parser(), completion)
        == parse_in_chunks(create_parser(), completion, range(len(completion)))
        == (text, "", boxes)
    )


def test_coordinates_are_scaled_and_clamped_to_image():
    completion = "<box>100 200 500 800</box><ref>tip</ref><point>500, 1200</point>"
    assert parse_in_chunks(GroundingParser((451, 300)), completion)[2] == {
        "boxes": [{"label": None, "box": [45, 60, 225, 240]}],
        "points": [{"label": "tip", "point": [225, 300]}],
    }


def test_coordinates_stay_in_text_without_image():
    assert parse_in_chunks(GroundingParser(None), f"At {BOX}.") == ("At 1 2 3 4.", "", {})


def test_box_in_reasoning_is_not_extracted():
    assert parse_in_chunks(create_parser(in_reasoning=True), f"{BOX}?\n</think>\n\nNo.") == (
        "No.",
        f"{BOX}?",
        {},
    )


FRAGMENTS = [
    *GROUNDING_TAGS,
    *(BOX, "<point>1 2</point>", "<think>", "</think>", "<", "</", "<bo", "x>", "1 2 ", "3", "²"),
    *(" ", "\n", ".", "cat", "{", "}", '{"box": "1 2 3 4"}', " " * 45),
]


@fuzz
@given(build_text_strategy(*FRAGMENTS), split_offsets)
def test_chunked_parsing_matches_unchunked_parsing(completion, offsets):
    for in_reasoning in (False, True):
        assert parse_in_chunks(create_parser(in_reasoning), completion, offsets) == parse_in_chunks(
            create_parser(in_reasoning), completion
        )


@fuzz
@given(build_text_strategy(*FRAGMENTS), split_offsets)
def test_only_tags_and_coordinates_are_removed(completion, offsets):
    text, _, _ = parse_in_chunks(GroundingParser(IMAGE_SIZE), completion, offsets)
    untagged = re.sub("|".join([*GROUNDING_TAGS, "</think>"]), "", completion)
    assert re.sub(r"[\d\s,]", "", text) == re.sub(r"[\d\s,]", "", untagged)


@fuzz
@given(build_text_strategy(*FRAGMENTS))
def test_demo_chunks_concatenate_to_result(completion):
    parser, formatter = create_parser(in_reasoning=True), ReasoningFormatter()
    deltas = [parser.parse_delta(character, final=False) for character in completion] + [
        parser.parse_delta("", final=True)
    ]
    text, reasoning, _ = parse_in_chunks(create_parser(in_reasoning=True), completion)
    chunks = [formatter.format_delta(delta.reasoning, delta.text) for delta in deltas]
    assert "".join(chunks) == ReasoningFormatter().format_delta(reasoning, text)


@pytest.mark.parametrize("fragment", ["1 ", " ", "\n", "<box>", "<ref>a", "{", "<"])
def test_repetitive_output_keeps_pending_text_bounded(fragment):
    parser = GroundingParser(IMAGE_SIZE)
    parser.parse_delta("<box>", final=False)
    for _ in range(300):
        parser.parse_delta(fragment, final=False)
        assert len(parser._pending_text) < 64
    assert parse_in_chunks(parser, fragment * 20_000)[2] == {}
