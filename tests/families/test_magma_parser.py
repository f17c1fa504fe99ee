import pytest
from hypothesis import given

from handlers.families.magma.actions import ActionStats, decode_action
from handlers.families.magma.output_parser import MagmaParser
from tests.families.scripted import build_text_strategy, fuzz, parse_in_chunks, split_offsets

STOP_TOKEN_ID = 128009
ACTION_TOKEN_IDS = [127857, 127873, 127868, 127904, 127861, 127874, 127744]


def create_parser(image_size=(1280, 720)):
    return MagmaParser(
        image_size=image_size,
        trace_scale=256,
        num_base_tokens=128000,
        stop_token_ids=frozenset({STOP_TOKEN_ID}),
        action_stats=None,
    )


def parse_fields(text):
    return parse_in_chunks(create_parser(), text)[2]


def test_box_includes_center_point_and_mark():
    assert parse_fields("Coordinate: (0.25, 0.10, 0.35, 0.20). Mark: 11") == {
        "mark": 11,
        "boxes": [{"label": None, "mark": 11, "box": [320, 72, 448, 144]}],
        "points": [{"label": None, "mark": 11, "point": [384, 108]}],
    }


@pytest.mark.parametrize(
    ("text", "points"),
    [
        ("Coordinate: (0.5, 0.25).", [[640, 180]]),
        ("mark: 1 at x=0.5 y=0.25", [[640, 180]]),
        ("[0.5, 1]", [[640, 720]]),
        ("(0.1,0.1),(0.3,0.3)", [[256, 144]]),
        ("Step 2: click (0.5, 0.25) in window 3", [[640, 180]]),
        ("(0.1, 0.1), (0.2, 0.2) and (0.5, 0.5)", [[128, 72], [256, 144], [640, 360]]),
        ("<box>(250,100),(350,200)</box>", [[384, 108]]),
        ("There are 2 cats and 3 dogs.", []),
        ("Answer 0 or 1.", []),
        ("It costs 0.5 or 1.5 euros.", []),
        ("(-0.5, 0.5)", []),
        ("(0.1, 0.2, 0.3)", []),
        ("Coordinate: (0.1, 0.2, 0.", []),
        ("Coordinate: (0.1, 0.2", []),
    ],
)
def test_coordinates_are_parsed_in_any_wording(text, points):
    assert [entry["point"] for entry in parse_fields(text).get("points", [])] == points


@pytest.mark.parametrize("text", ["Mark: 7", "mark:7.", '{"ACTION": "CLICK", "MARK": 7}'])
def test_mark_is_parsed_without_coordinates(text):
    assert parse_fields(text) == {"mark": 7}


def test_plan_returns_only_traces():
    text = (
        "Mark: 3 will move, and their future positions are: "
        '"Mark 3": "[[128,64],[64,128]]"\n\n"Mark 5": "[[0,256],[1'
    )
    assert parse_fields(text) == {
        "traces": [
            {"mark": 3, "points": [[640, 180], [320, 360]]},
            {"mark": 5, "points": [[0, 720]]},
        ]
    }


def test_boxes_and_text_are_preserved_across_chunks():
    completion = "A cat <box>1 2 3 4</box> sits by a dog <box>500 600 700 800</box>."
    text, _, fields = parse_in_chunks(create_parser(), completion, range(len(completion)))
    assert text == "A cat 1 2 3 4 sits by a dog 500 600 700 800."
    assert [entry["box"] for entry in fields["boxes"]] == [[1, 1, 3, 2], [640, 432, 896, 576]]


def test_no_coordinates_are_returned_without_image():
    assert parse_in_chunks(create_parser(image_size=None), "(0.5, 0.5)") == ("(0.5, 0.5)", "", {})


def test_action_tokens_decode_to_bin_centers_and_denormalize():
    action = decode_action(ACTION_TOKEN_IDS, 128000)
    expected = [0.1176, -0.0078, 0.0314, -0.2510, 0.0863, -0.0157, 0.9961]
    assert action == pytest.approx(expected, abs=1e-4)
    stats = ActionStats(q01=[0] * 7, q99=[10] * 7, mask=[True] * 6 + [False])
    denormalized = [5.588, 4.961, 5.157, 3.745, 5.431, 4.922, 0.996]
    assert stats.denormalize_action(action) == pytest.approx(denormalized, abs=1e-3)


@pytest.mark.parametrize(
    ("token_ids", "is_action"),
    [
        ([*ACTION_TOKEN_IDS, STOP_TOKEN_ID], True),
        ([5, *ACTION_TOKEN_IDS, STOP_TOKEN_ID], True),
        (ACTION_TOKEN_IDS, True),  # max_new_tokens was 7
        ([*ACTION_TOKEN_IDS, 127999], False),  # truncated: these may not be the final seven tokens
        ([*ACTION_TOKEN_IDS[1:], STOP_TOKEN_ID], False),
        ([*ACTION_TOKEN_IDS[1:], 127743, STOP_TOKEN_ID], False),
        ([*ACTION_TOKEN_IDS[1:], 128000, STOP_TOKEN_ID], False),
        ([STOP_TOKEN_ID], False),
    ],
)
def test_action_requires_seven_trailing_action_tokens(token_ids, is_action):
    assert ("robot_action" in create_parser().extract_fields(token_ids)) == is_action


FRAGMENTS = [
    *("<box>", "</box>", "<box", "(", ")", "[", "]", ",", " ", "0.5", "1", "250", "-", ".", "٣"),
    *("(0.1, 0.2)", "Mark: ", "and their future positions are:", '"Mark 1": "[[1,2]', "9" * 400),
]


@fuzz
@given(build_text_strategy(*FRAGMENTS), split_offsets)
def test_chunked_parsing_matches_unchunked_parsing(completion, offsets):
    _, _, fields = unchunked = parse_in_chunks(create_parser(), completion)
    assert parse_in_chunks(create_parser(), completion, offsets) == unchunked
    for x, y in (entry["point"] for entry in fields.get("points", [])):
        assert 0 <= x <= 1280 and 0 <= y <= 720


@pytest.mark.parametrize("fragment", ["1", "(", "(1,", "<box>", " ", "mark:"])
def test_repetitive_output_is_parsed_in_linear_time(fragment):
    """A quadratic parser would take many minutes on this input."""
    assert parse_in_chunks(create_parser(), "x" + fragment * 50_000)[2] == {}
