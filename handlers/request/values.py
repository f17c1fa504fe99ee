"""Validation of JSON values. Errors quote at most a sanitized key from the request."""

import json
import re
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Any

from handlers.errors import RequestError

NAME_PATTERN = re.compile(r"[\w-]{1,40}", re.ASCII)
SURROGATE_PATTERN = re.compile("[\ud800-\udfff]")
JSON_TYPE_NAMES: dict[type, str] = {
    type(None): "null",
    bool: "true or false",
    int: "a number",
    float: "a number",
    str: "a string",
    list: "a list",
    dict: "an object",
}


def write_json(value: Any, field: str) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError):
        raise RequestError(
            f"{field}: expected a JSON-serializable value with finite numbers"
        ) from None


def check_text(value: Any, field: str) -> str:
    if not isinstance(value, str):
        raise make_type_error(value, field, "a string")
    if not value.isascii() and (surrogate := SURROGATE_PATTERN.search(value)):
        raise RequestError(
            f"{field}: character {surrogate.start()} is an unpaired surrogate, "
            "such as half of an emoji; send valid Unicode"
        )
    return value


def check_object(value: Any, field: str) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        raise make_type_error(value, field, "an object")
    return value


def check_keys(value: Mapping[Any, Any], known_names: frozenset[str], field: str) -> None:
    for key in value:
        if key not in known_names and value[key] is not None:
            raise RequestError(
                f"{field}.{sanitize_key(key)}: unknown field; {suggest_name(key, known_names)}"
            )


def make_type_error(value: Any, field: str, expected: str) -> RequestError:
    actual = JSON_TYPE_NAMES.get(type(value), type(value).__name__)
    return RequestError(f"{field}: expected {expected}, not {actual}")


def sanitize_key(key: Any) -> str:
    """Return `key` if it is a short identifier that is safe to quote, otherwise a substitute."""
    return key if isinstance(key, str) and NAME_PATTERN.fullmatch(key) else "(a key)"


def suggest_name(key: Any, known_names: Iterable[str]) -> str:
    names = sorted(known_names)
    matches = get_close_matches(sanitize_key(key), names, n=1)
    if matches:
        return f"did you mean `{matches[0]}`?"
    return f"use one of {', '.join(names)}" if len(names) <= 10 else "omit it"
