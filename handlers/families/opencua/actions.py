"""Parses the pyautogui code in a completion into actions. The code is never executed."""

import ast
import json
import re
import textwrap
import threading
from typing import Any

from handlers.families.shared.buffered_parser import BufferedOutputParser
from handlers.families.shared.coordinates import to_pixels
from handlers.processing.multimodal import PlaceholderLayout

MAX_CODE_CHARS = 20_000  # `ast.parse` is superlinear in the line length
MODULES = ("pyautogui", "computer")

# The positional parameter names of each function.
_CLICK_PARAMETERS = ("x", "y", "interval", "button", "duration")
_OFFSET_PARAMETERS = ("xOffset", "yOffset", "duration")
SIGNATURES = {
    "click": ("x", "y", "clicks", "interval", "button", "duration"),
    **dict.fromkeys(["doubleClick", "tripleClick", "triple_click"], _CLICK_PARAMETERS),
    **dict.fromkeys(["leftClick", "rightClick", "middleClick"], ("x", "y", "interval", "duration")),
    **dict.fromkeys(["moveTo", "dragTo"], ("x", "y", "duration")),
    **dict.fromkeys(["move", "moveRel", "drag", "dragRel"], _OFFSET_PARAMETERS),
    **dict.fromkeys(["mouseDown", "mouseUp"], ("x", "y", "button")),
    **dict.fromkeys(["scroll", "hscroll", "vscroll"], ("clicks", "x", "y")),
    **dict.fromkeys(["write", "typewrite"], ("message", "interval")),
    **dict.fromkeys(["keyDown", "keyUp"], ("key",)),
    **dict.fromkeys(["sleep", "wait"], ("seconds",)),
    "press": ("keys", "presses", "interval"),
    "hotkey": ("keys",),
    "terminate": ("status", "answer"),
}

# Backticks are a code fence only at the start or end of a line; elsewhere they are string content.
FENCE = re.compile(r"^[ \t]*```(?:\w+(?=\s))?|```\w*[ \t\r]*$", re.MULTILINE)
FIRST_CALL = re.compile(rf"^[ \t]*(?:{'|'.join(MODULES)})\.\w+\(", re.MULTILINE)

_parser_lock = threading.Lock()  # before Python 3.11.8, threads share the parser's depth counter


class ActionParser(BufferedOutputParser):
    def __init__(self, screenshot: PlaceholderLayout | None) -> None:
        super().__init__()
        self._screenshot = screenshot

    def extract_fields(self, token_ids: list[int]) -> dict[str, Any]:
        actions = parse_actions(self.text, self._screenshot)
        return {"actions": actions} if actions else {}


def parse_actions(completion: str, screenshot: PlaceholderLayout | None) -> list[dict[str, Any]]:
    """Return the top-level calls in the last code block that have only literal arguments."""
    actions = []
    for statement in _parse_statements(_extract_last_code_block(completion)):
        match statement:
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(module), name)) as call):
                if module in MODULES and (action := _parse_action(name, call, screenshot)):
                    actions.append(action)
    return actions


def _extract_last_code_block(completion: str) -> str:
    if blocks := FENCE.split(completion)[1::2]:
        return blocks[-1]
    first_call = FIRST_CALL.search(completion)
    return completion[first_call.start() :] if first_call else ""


def _parse_statements(code: str) -> list[ast.stmt]:
    """Parse up to the first syntax error: `code` may be truncated or followed by prose."""
    if len(code) > MAX_CODE_CHARS:
        return []
    lines = textwrap.dedent(code.replace("\r\n", "\n")).split("\n")
    for _ in range(2):
        try:
            with _parser_lock:
                return ast.parse("\n".join(lines)).body
        except SyntaxError as error:
            lines = lines[: (error.lineno or 1) - 1]
        except (ValueError, RecursionError, MemoryError):  # a null byte, or excessive nesting
            break
    return []


def _parse_action(
    name: str, call: ast.Call, screenshot: PlaceholderLayout | None
) -> dict[str, Any] | None:
    try:
        arguments = _bind_arguments(name, [ast.literal_eval(argument) for argument in call.args])
        for keyword in call.keywords:
            value = ast.literal_eval(keyword.value)
            arguments.update({keyword.arg: value} if keyword.arg else value)
        if screenshot:
            arguments |= _scale_coordinates(arguments, screenshot)
        # Reject literals that are not JSON-serializable: bytes, sets, infinities, lone surrogates.
        encoded = json.dumps(arguments, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, TypeError, OverflowError, RecursionError):
        return None
    return {"name": name, "arguments": json.loads(encoded)}


def _bind_arguments(name: str, values: list[Any]) -> dict[str, Any]:
    names = SIGNATURES.get(name, ())
    starts_with_list = bool(values) and isinstance(values[0], list | tuple)
    if name == "hotkey" and values and not starts_with_list:
        values = [values]
    elif names[:2] == ("x", "y") and starts_with_list:  # click((10, 20))
        values = [*values[0], *values[1:]]
    extra_values = values[len(names) :]
    return dict(zip(names, values, strict=False)) | ({"args": extra_values} if extra_values else {})


def _scale_coordinates(arguments: dict[str, Any], screenshot: PlaceholderLayout) -> dict[str, int]:
    """Map x and y to the original image from resized pixels or, rarely, relative coordinates."""
    assert screenshot.original_size and screenshot.resized_size
    coordinates = {
        axis: arguments[axis] for axis in "xy" if type(arguments.get(axis)) in (int, float)
    }
    point = [coordinates.get(axis, 0) for axis in "xy"]
    is_relative = all(0 <= value <= 1 for value in point) and float in map(type, point)
    mapped = to_pixels(
        point, 1 if is_relative else screenshot.resized_size, screenshot.original_size
    )
    return {axis: value for axis, value in zip("xy", mapped, strict=True) if axis in coordinates}
