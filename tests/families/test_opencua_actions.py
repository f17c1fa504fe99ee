import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from handlers.families.opencua.actions import MAX_CODE_CHARS, ActionParser, parse_actions
from handlers.processing.multimodal import PlaceholderLayout
from tests.families.scripted import build_text_strategy, fuzz, parse_in_chunks, split_offsets

FULL_HD = PlaceholderLayout((), (), original_size=(1920, 1080), resized_size=(1932, 1092))
POINT = {"x": 1434, "y": 339}
CLICK = "pyautogui.click(x=1443, y=343)"
CLICK_ACTIONS = [{"name": "click", "arguments": POINT}]


def parse_code(code):
    return parse_actions(f"```python\n{code}\n```", FULL_HD)


@pytest.mark.parametrize(
    ("code", "name", "arguments"),
    [
        (CLICK, "click", POINT),
        ("pyautogui.click(1443, 343, 2)", "click", POINT | {"clicks": 2}),
        ("pyautogui.moveTo((1443, 343))", "moveTo", POINT),
        ("pyautogui.dragTo(1443, y=343.0, button='left')", "dragTo", POINT | {"button": "left"}),
        ("pyautogui.rightClick(x=1443)", "rightClick", {"x": 1434}),
        ("pyautogui.click()", "click", {}),
        ("computer.triple_click(x=1443, y=343)", "triple_click", POINT),
        ("pyautogui.scroll(-500, x=1443, y=343)", "scroll", {"clicks": -500} | POINT),
        ("pyautogui.moveRel(1443, -343)", "moveRel", {"xOffset": 1443, "yOffset": -343}),
        ("pyautogui.click(x=0.5, y=0.25)", "click", {"x": 960, "y": 270}),
        ("pyautogui.click(x=1, y=1)", "click", {"x": 0, "y": 0}),
        (f"pyautogui.write('{CLICK}')", "write", {"message": CLICK}),
        (
            "pyautogui.write('```python ``` 你好!\\n')",
            "write",
            {"message": "```python ``` 你好!\n"},
        ),
        ("pyautogui.write('''one\ntwo''')", "write", {"message": "one\ntwo"}),
        ("pyautogui.hotkey('ctrl', 'c')", "hotkey", {"keys": ["ctrl", "c"]}),
        ("pyautogui.hotkey(['ctrl', 'c'])", "hotkey", {"keys": ["ctrl", "c"]}),
        ("pyautogui.press('enter', presses=2)", "press", {"keys": "enter", "presses": 2}),
        ("computer.wait()", "wait", {}),
        ("computer.terminate(status='success')", "terminate", {"status": "success"}),
        ("computer.zoom(3, x=1443, y=343)", "zoom", {"args": [3]} | POINT),
    ],
)
def test_call_is_parsed_as_an_action(code, name, arguments):
    assert parse_code(code) == [{"name": name, "arguments": arguments}]


@pytest.mark.parametrize(
    "completion",
    [
        f"## Thought:\n```\npyautogui.press('a')\n```\n## Code:\n```code\n{CLICK}\n```\nDone.",
        f"## Code: ```python\r\n  {CLICK}\r\n```",
        f"```python {CLICK}```",
        f"```{CLICK}```",
        f"```python\nimport pyautogui  # first\n{CLICK}",
        f"```python\n{CLICK}\npyautogui.write('cut sho",
        f"```python\n{CLICK}\npyautogui.write('''\npyautogui.press('a')\n",
        CLICK,
        f"I'll open it.\n{CLICK}\nThat's all.",
    ],
)
def test_last_code_block_is_parsed(completion):
    assert parse_actions(completion, FULL_HD) == CLICK_ACTIONS


def test_actions_preserve_statement_order():
    actions = parse_code("pyautogui.keyDown('a'); computer.wait()\npyautogui.keyUp('a')")
    assert [action["name"] for action in actions] == ["keyDown", "wait", "keyUp"]


def test_coordinates_are_unscaled_without_a_screenshot():
    assert parse_actions(CLICK, None) == [{"name": "click", "arguments": {"x": 1443, "y": 343}}]


def test_code_is_never_executed(tmp_path):
    create_file = f"open({str(tmp_path / 'ran')!r}, 'w')"
    assert (
        parse_code(f"{create_file}\npyautogui.write({create_file})\nos.remove('x')\n{CLICK}")
        == CLICK_ACTIONS
    )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "argument",
    [
        *["x=1e999", "b'bytes'", "{1}", "1j", "'\\ud800'", "{[]: 1}", "**1", "*a", "'\0'"],
        *["[" * 5000, "-" * 10_000 + "1", "a." * 5000 + "a", "0x" + "f" * 5000],
        repr("a" * MAX_CODE_CHARS),
    ],
    ids=lambda argument: repr(argument[:8]),
)
def test_invalid_or_non_serializable_argument_produces_no_action(argument):
    assert parse_code(f"pyautogui.click({argument})") == []


@fuzz
@given(st.text(max_size=20), st.integers(0, 1931), st.integers(0, 1091))
def test_strings_round_trip_and_coordinates_are_scaled(text, x, y):
    write, click = parse_code(f"pyautogui.write({text!r})\npyautogui.click({x}, {y})")
    assert write["arguments"] == {"message": text}
    assert click["arguments"] == {"x": x * 1920 // 1932, "y": y * 1080 // 1092}


@fuzz
@given(
    build_text_strategy("```", "python", "\n", f"\n{CLICK}\n", "pyautogui.press(", ")", "'", " "),
    split_offsets,
)
def test_action_parser_is_independent_of_chunk_boundaries(text, offsets):
    completion, _, fields = expected = parse_in_chunks(ActionParser(FULL_HD), text)
    assert parse_in_chunks(ActionParser(FULL_HD), text, offsets) == expected
    assert completion == text.strip()
    assert json.loads(json.dumps(fields, allow_nan=False)) == fields


@pytest.mark.parametrize("unit", [" ", "`", "a", "```\n", "pyautogui."])
def test_repetitive_output_is_parsed_in_linear_time(unit):
    """A quadratic search would time out at this length."""
    assert parse_actions(f"{unit * 200_000}\n```python\n{CLICK}\n```", FULL_HD) == CLICK_ACTIONS
