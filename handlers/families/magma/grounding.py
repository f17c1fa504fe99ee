"""Parses marks, coordinates and traces from a completion and converts them to pixels."""

import re
from typing import Any

from handlers.families.shared.coordinates import Size, to_pixels

BOX_TAG_SCALE = 1000

# Quantifiers are bounded, so that matching takes linear time and every number can be converted.
_MARK = re.compile(r"""\bmark["']?\s{0,4}:\s{0,4}["']?(\d{1,9})(?!\.?\d)""", re.IGNORECASE)
_BOX_TAG = re.compile(r"<box>([\d\s(),]{1,48})</box>")
_BRACKETED = re.compile(r"[(\[]([\d\s.,]{1,128})[)\]]")
_NUMBER = re.compile(r"-?(?:\d*\.\d+|\d+)")
_TRACE_PREFIX = "and their future positions are:"
_TRACE = re.compile(r'"Mark (\d{1,9})":\s{0,4}"([\d\s,\[\]]*+)')
_TRACE_POINT = re.compile(r"\[(\d{1,4}),\s?(\d{1,4})\]")


def parse_grounding(text: str, image_size: Size, trace_scale: int) -> dict[str, Any]:
    """Return `traces` for a plan; otherwise the `mark`, `boxes` and `points` found in `text`."""
    _, is_plan, trace_text = text.partition(_TRACE_PREFIX)
    if is_plan:
        traces = _parse_traces(trace_text, image_size, trace_scale)
        return {"traces": traces} if traces else {}

    marks = [int(mark) for mark in _MARK.findall(text)]
    shapes, scale = _find_shapes(_MARK.sub(" ", text))
    fields: dict[str, Any] = {"mark": marks[0]} if marks else {}
    for index, values in enumerate(shapes):
        entry = {"label": None} | ({"mark": marks[index]} if len(marks) == len(shapes) else {})
        if len(values) == 4:
            box = to_pixels(values, scale, image_size)
            fields.setdefault("boxes", []).append(entry | {"box": box})
            values = [round((values[axis] + values[axis + 2]) / 2, 9) for axis in (0, 1)]
        point = to_pixels(values, scale, image_size)
        fields.setdefault("points", []).append(entry | {"point": point})
    return fields


def _find_shapes(text: str) -> tuple[list[list[float]], int]:
    """Return the coordinates of each point (2 values) or box (4 values), and their scale."""
    tagged = (_parse_coordinates(match, BOX_TAG_SCALE) for match in _BOX_TAG.findall(text))
    if shapes := list(filter(None, tagged)):
        return shapes, BOX_TAG_SCALE
    # A single shape may have any wording. If there are other numbers, it must be in brackets.
    # An unclosed bracket indicates truncation: the first half of a box is not a point.
    is_truncated = sum(map(text.count, "([")) > sum(map(text.count, ")]"))
    if not is_truncated and (shape := _parse_normalized_coordinates(text)):
        return [shape], 1
    return list(filter(None, map(_parse_normalized_coordinates, _BRACKETED.findall(text)))), 1


def _parse_normalized_coordinates(text: str) -> list[float]:
    # Require a decimal point, so that "Step 0 or 1" is not parsed as a point.
    has_decimal = any("." in number for number in _NUMBER.findall(text))
    return _parse_coordinates(text, 1) if has_decimal else []


def _parse_coordinates(text: str, scale: int) -> list[float]:
    values = [float(number) for number in _NUMBER.findall(text)]
    return values if len(values) in (2, 4) and all(0 <= value <= scale for value in values) else []


def _parse_traces(text: str, image_size: Size, scale: int) -> list[dict[str, Any]]:
    traces = []
    for mark, path in _TRACE.findall(text):
        points = [
            to_pixels([int(x), int(y)], scale, image_size) for x, y in _TRACE_POINT.findall(path)
        ]
        if points:
            traces.append({"mark": int(mark), "points": points})
    return traces
