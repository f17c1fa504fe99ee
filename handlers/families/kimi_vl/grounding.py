"""Parses Kimi-VL's points and boxes, which are plain text with coordinates from 0 to 1."""

import json
import re
from typing import Any

from handlers.families.shared.buffered_parser import BufferedOutputParser
from handlers.families.shared.coordinates import Size, to_pixels

_FRACTION = r"\s*(0(?:\.[0-9]{1,20})?|1(?:\.0{1,20})?)\s*"
POINT = re.compile(rf"\(\s*x\s*={_FRACTION},\s*y\s*={_FRACTION}\)")
BOX = re.compile(rf"""["']bbox_2d["']\s*:\s*\[{",".join([_FRACTION] * 4)}\]""")
# Matches only valid JSON strings, so `json.loads` cannot fail on a match.
LABEL = re.compile(r'"label"\s*:\s*("(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*")')


class GroundingParser(BufferedOutputParser):
    """Leaves the text unchanged, because the coordinates are part of its prose or JSON."""

    def __init__(self, size: Size | None) -> None:
        super().__init__()
        self._size = size

    def extract_fields(self, token_ids: list[int]) -> dict[str, Any]:
        return parse_grounding(self.text, self._size) if self._size else {}


def parse_grounding(completion: str, size: Size) -> dict[str, Any]:
    def scale_match(match: re.Match[str]) -> list[int]:
        return to_pixels([float(value) for value in match.groups()], 1, size, round)

    points = [{"label": None, "point": scale_match(match)} for match in POINT.finditer(completion)]
    boxes = []
    for object_text in re.split(r"[{}]", completion):  # a label applies within its JSON object
        label = _parse_label(object_text)
        boxes += [
            {"label": label, "box": scale_match(match)} for match in BOX.finditer(object_text)
        ]
    return {name: values for name, values in [("boxes", boxes), ("points", points)] if values}


def _parse_label(object_text: str) -> str | None:
    match = LABEL.search(object_text)
    # An escape sequence may decode to a lone surrogate, which UTF-8 cannot encode.
    return json.loads(match[1]).encode(errors="replace").decode() if match else None
