"""Parses `<ref>a cat</ref><box>1 2 3 4</box>` into the text "a cat" and a labeled box."""

import json
import re
from collections.abc import Iterator
from typing import Any

from handlers.engine.detokenizer import split_partial_match
from handlers.families.shared.coordinates import Size, to_pixels
from handlers.processing.output_parser import OutputParser, ParsedDelta, WhitespaceTrimmer

COORDINATE_SCALE = 1000
GROUNDING_TAGS = tuple(
    f"<{slash}{name}>" for name in ("ref", "box", "point", "quad") for slash in ("", "/")
)
RESPONSE_FIELDS = {"box": "boxes", "point": "points"}
COORDINATE_COUNTS = {"box": 4, "point": 2}
_REMOVED_TAGS = (*GROUNDING_TAGS, "</think>")  # the reference server removes an unmatched </think>

# Quantifiers are bounded, which bounds the amount of text that is buffered or scanned twice.
_COORDINATES = r"[\d\s,]{0,48}"
_UNCLOSED_SHAPE = re.compile(rf"<(?:box|point)>{_COORDINATES}\Z")
_SHAPE = rf"<(?P<shape>box|point)>(?P<coordinates>{_COORDINATES})</(?P=shape)>"
_TAG = re.compile("|".join([_SHAPE, *_REMOVED_TAGS]))
_JSON_BOX = re.compile(rf"(?:<box>)?({_COORDINATES})(?:</box>)?")
_JSON_OBJECT = re.compile(r"\{[^{}]{1,1000}+\}")


class GroundingParser(OutputParser):
    """Removes grounding tags and parsed coordinates. Other text between the tags is kept."""

    def __init__(self, image_size: Size | None) -> None:
        """`image_size` is that of the last image. If it is None, coordinates stay in the text."""
        self._image_size = image_size
        self._raw_chunks: list[str] = []
        self._pending_text = ""
        self._space_normalizer = _SpaceNormalizer()
        self._trimmer = WhitespaceTrimmer()
        self._fields: dict[str, list[dict[str, Any]]] = {}
        self._label: str | None = None
        self._is_label_used = False
        self._ref_chunks: list[str] | None = None  # the text of an unclosed <ref>

    def parse_delta(self, text: str, *, final: bool) -> ParsedDelta:
        self._raw_chunks.append(text)
        text = self._pending_text + text
        text, self._pending_text = (text, "") if final else _split_incomplete_tag(text)
        output_chunks, start = [], 0
        for tag in _TAG.finditer(text):
            output_chunks += [self._process_text(text[start : tag.start()]), self._process_tag(tag)]
            start = tag.end()
        output_chunks.append(self._process_text(text[start:]))
        return ParsedDelta(self._trimmer.trim("".join(output_chunks)))

    def extract_fields(self, token_ids: list[int]) -> dict[str, Any]:
        json_boxes = list(self._iter_json_boxes("".join(self._raw_chunks)))
        # Boxes in a JSON list have labels, and may lack their tags.
        use_json_boxes = json_boxes and len(json_boxes) >= len(self._fields.get("boxes", ()))
        return self._fields | ({"boxes": json_boxes} if use_json_boxes else {})

    def _process_text(self, text: str) -> str:
        if self._ref_chunks is not None:
            self._ref_chunks.append(text)
        if self._is_label_used and any(map(str.isalnum, text)):  # a word ends the label's scope
            self._label = None
        return self._space_normalizer.normalize_text(text)

    def _process_tag(self, tag: re.Match[str]) -> str:
        if tag[0] == "<ref>":
            self._ref_chunks = []
        elif tag[0] == "</ref>" and self._ref_chunks is not None:
            self._label = "".join(self._ref_chunks).strip()
            self._is_label_used, self._ref_chunks = False, None
        elif shape := tag["shape"]:
            pixels = self._parse_coordinates(shape, tag["coordinates"])
            if pixels is None:
                return self._process_text(tag["coordinates"])
            entry = {"label": self._label, shape: pixels}
            self._fields.setdefault(RESPONSE_FIELDS[shape], []).append(entry)
            self._is_label_used = True
            self._space_normalizer.mark_removal()
        return ""

    def _parse_coordinates(self, shape: str, text: str) -> list[int] | None:
        values = [min(int(number), COORDINATE_SCALE) for number in text.replace(",", " ").split()]
        if self._image_size is None or len(values) != COORDINATE_COUNTS[shape]:
            return None
        return to_pixels(values, COORDINATE_SCALE, self._image_size)

    def _iter_json_boxes(self, text: str) -> Iterator[dict[str, Any]]:
        """Yield the box strings of each JSON object, labeled with its first other string value."""
        for object_text in _JSON_OBJECT.findall(text):
            try:
                entries = json.loads(object_text).items()
            except (ValueError, RecursionError):
                continue
            labels, boxes = [], []
            for key, value in entries:
                if not isinstance(value, str):
                    continue
                # Require "box" in the key or value: a phone number can also be four integers.
                match = _JSON_BOX.fullmatch(value) if "box" in key.lower() + value else None
                if match and (box := self._parse_coordinates("box", match[1])):
                    boxes.append(box)
                else:
                    labels.append(_TAG.sub("", value))
            yield from ({"label": labels[0] if labels else None, "box": box} for box in boxes)


class _SpaceNormalizer:
    """Fixes the spaces around removed boxes: "a cat <box/>, <box/>asleep" -> "a cat, asleep"."""

    def __init__(self) -> None:
        self._num_pending_spaces = 0  # buffered because a box may follow
        self._is_after_word = False
        self._is_after_removal = False

    def mark_removal(self) -> None:
        self._is_after_removal = True

    def normalize_text(self, text: str) -> str:
        if self._is_after_removal and text:
            self._is_after_removal = False
            if text[0].isspace() or text[0] in ".,;:!?)":
                self._num_pending_spaces = 0
            elif self._is_after_word and text[0].isalnum():
                self._num_pending_spaces = 1
        stripped = text.rstrip(" ")
        if not stripped:
            self._num_pending_spaces += len(text)
            return ""
        spaces = " " * self._num_pending_spaces
        self._num_pending_spaces = len(text) - len(stripped)
        self._is_after_word = stripped[-1].isalnum()
        return spaces + stripped


def _split_incomplete_tag(text: str) -> tuple[str, str]:
    """Split off a trailing partial tag, or coordinates whose closing tag may still arrive."""
    complete_text, _ = split_partial_match(text, _REMOVED_TAGS)
    unclosed_shape = _UNCLOSED_SHAPE.search(complete_text)
    split_index = unclosed_shape.start() if unclosed_shape else len(complete_text)
    return text[:split_index], text[split_index:]
