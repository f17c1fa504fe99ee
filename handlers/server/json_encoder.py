"""JSON encoding of responses. A large one takes many calls, because each call holds the GIL."""

import json
import math
from collections.abc import Iterator
from typing import Any

CHUNK_CHARS = 128 * 1024
VALUES_PER_CALL = 4096
MAX_ELEMENT_DEPTH = 2  # list elements that are nested no deeper are encoded several at a time

# ASCII only, because some clients split server-sent events at any Unicode line separator.
encode_json = json.JSONEncoder(separators=(",", ":"), ensure_ascii=True).encode


def encode_json_chunks(value: Any) -> list[bytes]:
    """Return chunks whose concatenation equals `encode_json(value)`."""
    chunks, buffer = [], bytearray()
    for fragment in _iter_fragments(value):
        if len(buffer) >= CHUNK_CHARS:
            chunks.append(bytes(buffer))
            buffer.clear()
        buffer += fragment.encode()
    return [*chunks, bytes(buffer)]


def _iter_fragments(value: Any) -> Iterator[str]:
    if isinstance(value, list) and value:
        yield from _iter_list_fragments(value)
    elif isinstance(value, dict) and _count_values(value, max_depth=1) == math.inf:
        for index, (key, child) in enumerate(value.items()):
            # Encoding the key in an object converts it to a string as `encode_json` does.
            yield ("," if index else "{") + encode_json({key: 0})[1:-2]
            yield from _iter_fragments(child)
        yield "}"
    else:
        yield encode_json(value)


def _iter_list_fragments(elements: list[Any]) -> Iterator[str]:
    # The elements of a list in a response have the same structure, so the first represents all.
    element_size = _count_values(elements[0], MAX_ELEMENT_DEPTH)
    if element_size == math.inf:
        for index, element in enumerate(elements):
            yield "," if index else "["
            yield from _iter_fragments(element)
    else:
        step = math.ceil(VALUES_PER_CALL / element_size)
        for start in range(0, len(elements), step):
            yield ("," if start else "[") + encode_json(elements[start : start + step])[1:-1]
    yield "]"


def _count_values(value: Any, max_depth: int) -> float:
    """Count the values in `value`. Return infinity if it is nested deeper than `max_depth`."""
    if not isinstance(value, dict | list):
        return 1
    if not max_depth:
        return math.inf
    children = value.values() if isinstance(value, dict) else value
    return 1 + sum(_count_values(child, max_depth - 1) for child in children)
