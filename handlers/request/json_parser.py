"""A JSON parser for untrusted input, with bounded memory and no long call that holds the GIL.

`json.loads` holds the GIL until it returns, and first decodes its whole input, at up to 4 bytes
per character. So the long strings of a large document are decoded in chunks, and `json` parses
only the remainder, called the skeleton.
"""

import codecs
import json
import json.scanner
import re
import secrets
from collections.abc import Callable
from typing import Any

from handlers.errors import RequestError
from handlers.media.limits import make_limit_error
from handlers.settings import MIB, Settings

MAX_DIRECT_BYTES = 64 * 1024  # a larger document has its long strings extracted
LONG_STRING_BYTES = 4096
STRING_CHUNK_BYTES = 256 * 1024
# Above either limit, the skeleton is parsed by the Python scanner, which lets other threads run.
MAX_C_SCANNER_VALUES = 250_000
MAX_C_SCANNER_BYTES = 4 * MIB
MAX_SKELETON_BYTES_PER_VALUE = 16  # an escaped surrogate pair, one character of text, takes 12
MEMORY_PER_VALUE = 192  # an object, its key and its entry in a container
MAX_BYTES_PER_CHAR = 4

# The groups are not possessive, because Python before 3.11.5 matches such groups incorrectly.
# Matches up to the opening quote of the first unterminated string.
COMPLETE_TOKENS = re.compile(rb'(?:[^"]++|"(?:[^"\\]++|\\.)*")*', re.DOTALL)
# Matches up to a string's closing quote, or its first incomplete escape sequence.
STRING_CONTENT = re.compile(rb'(?:[^"\\]++|\\u[0-9a-fA-F]{4}|\\[^u])*')
KEY_SEPARATOR = re.compile(rb"\s{0,1024}:")
# A number that replaces each long string in the skeleton. It is random, so no client can send it.
PLACEHOLDER = f"0.{secrets.randbits(128)}"

ReserveMemory = Callable[[int], object]


def parse_json(
    text: str | bytes, field: str, settings: Settings, reserve: ReserveMemory = lambda _: None
) -> Any:
    """Parse `text`, calling `reserve` with the size in bytes of each allocation that it needs."""
    long_strings: list[str] = []
    try:
        if len(text) > MAX_DIRECT_BYTES:
            reserve(len(text))
            if isinstance(text, bytes) and "utf-8" not in (encoding := json.detect_encoding(text)):
                reserve(MAX_BYTES_PER_CHAR * len(text))
                text = text.decode(encoding, "surrogatepass")  # UTF-16 or 32, as `json.loads` does
            data = text.encode(errors="surrogatepass") if isinstance(text, str) else text
            text, long_strings = _extract_long_strings(data, field, settings, reserve)
        num_values = _count_values(text, field, settings)
        # Each character exists twice: in the decoded document and in a parsed string.
        reserve(num_values * MEMORY_PER_VALUE + 2 * MAX_BYTES_PER_CHAR * len(text))
        value = _parse_skeleton(text, long_strings, num_values, field, settings)
    except RequestError:
        raise
    except RecursionError:
        raise _make_depth_error(field, settings) from None
    except json.JSONDecodeError as error:
        # Extraction preserves line numbers, but not columns.
        location = f"line {error.lineno}" + ("" if long_strings else f", column {error.colno}")
        raise RequestError(f"{field}: not valid JSON: {error.msg} ({location})") from None
    except ValueError:
        raise RequestError(
            f"{field}: not valid JSON: invalid UTF-8 or an integer with too many digits"
        ) from None
    _check_depth(value, field, settings)
    return value


def _get_max_values(settings: Settings) -> int:
    """Return an upper bound on the number of values, or of text characters, in a valid request."""
    return settings.max_text_chars + settings.max_grammar_bytes + 2 * settings.max_vocab_words


def _extract_long_strings(
    data: bytes, field: str, settings: Settings, reserve: ReserveMemory
) -> tuple[bytes, list[str]]:
    """Return the skeleton of `data`, and the string for each `PLACEHOLDER` in it."""
    max_text_chars = _get_max_values(settings)
    max_bytes = max(MAX_SKELETON_BYTES_PER_VALUE * max_text_chars, MAX_C_SCANNER_BYTES)
    skeleton, long_strings, start = bytearray(), [], 0
    while start < len(data):
        end = _find_match_end(COMPLETE_TOKENS, data, start, start + LONG_STRING_BYTES)
        if end > start:
            skeleton += data[start:end]
        else:
            string, end = _decode_string(data, start, max_text_chars, field, settings)
            if not string.isascii():
                max_text_chars -= len(string)
                reserve(MAX_BYTES_PER_CHAR * len(string))
            if not KEY_SEPARATOR.match(data, end):
                long_strings.append(string)
                skeleton += f" {PLACEHOLDER} ".encode()
            else:  # a key must remain a string; `max_bytes` bounds the copy
                skeleton += data[start : min(end, start + max_bytes + 1)]
        if len(skeleton) > max_bytes:
            raise _make_size_error(field, max_bytes, "bytes of JSON other than long strings")
        start = end
    return bytes(skeleton), long_strings


def _decode_string(
    data: bytes, quote_index: int, max_text_chars: int, field: str, settings: Settings
) -> tuple[str, int]:
    """Decode the string that opens at `quote_index`. Return it and the index after its end.

    Only media, which is ASCII, may be longer than `max_text_chars`.
    """
    string, start, is_closed = "", quote_index + 1, False
    while not is_closed:
        limit = start + STRING_CHUNK_BYTES
        if (end := data.find(b'"', start, limit)) < 0:
            end = limit
        if data.find(b"\\", start, end) >= 0:
            end = _find_match_end(STRING_CONTENT, data, start, limit)
        is_closed = data.startswith(b'"', end)
        escaped, num_bytes = codecs.utf_8_decode(data[start:end], "surrogatepass", is_closed)
        try:
            chunk = json.loads(f'"{escaped}"')
        except json.JSONDecodeError:
            raise _make_string_error(field, quote_index) from None
        if not is_closed and "\ud800" <= chunk[-1:] <= "\udbff" and escaped[-1].isascii():
            # Decode the escape sequences of a surrogate pair together, in the next chunk.
            chunk, num_bytes = chunk[:-1], num_bytes - len(r"\ud800")
        if not is_closed and not num_bytes:
            raise _make_string_error(field, quote_index)
        if len(string) + len(chunk) > max_text_chars and not (string.isascii() and chunk.isascii()):
            actual = f"more than {_get_max_values(settings):,} characters of text"
            raise make_limit_error(field, actual, settings, "max_text_chars")
        string += chunk  # CPython resizes it in place, whereas `join` would copy it in one call
        start += num_bytes
    return string, start + 1


def _find_match_end(pattern: re.Pattern[bytes], data: bytes, start: int, limit: int) -> int:
    match = pattern.match(data, start, limit)
    return match.end() if match else start


def _count_values(text: Any, field: str, settings: Settings) -> int:
    """Return an upper bound on the number of values, counted from delimiters, and limit it."""
    delimiters = ",[{" if isinstance(text, str) else b",[{"
    num_commas, num_lists, num_objects = map(text.count, delimiters)
    num_containers, max_values = num_lists + num_objects, _get_max_values(settings)
    if num_commas + num_containers > max_values:
        raise _make_size_error(field, max_values, "JSON values")
    if num_containers > max_values // 16:
        raise _make_size_error(field, max_values // 16, "JSON lists and objects")
    return num_commas + num_containers + 1


def _parse_skeleton(
    text: str | bytes, long_strings: list[str], num_values: int, field: str, settings: Settings
) -> Any:
    options: dict[str, Any] = {}
    if num_values > MAX_C_SCANNER_VALUES or len(text) > MAX_C_SCANNER_BYTES:
        options = {"cls": _PythonDecoder, "memo": _KeyMemo(_get_max_values(settings) // 8, field)}
    if long_strings:
        long_strings = long_strings[::-1]
        options["parse_float"] = lambda number: (
            long_strings.pop() if number == PLACEHOLDER else float(number)
        )
    try:
        return json.loads(text, **options)
    finally:
        long_strings.clear()  # the Python scanner is a reference cycle, which outlives this call


class _KeyMemo(dict[str, str]):
    """The scanner's table of distinct keys, bounded because each dict is built in one call."""

    def __init__(self, max_keys: int, field: str) -> None:
        self._max_keys, self._field = max_keys, field

    def setdefault(self, key: str, default: str, /) -> str:
        if len(self) > self._max_keys:
            raise _make_size_error(self._field, self._max_keys, "distinct JSON keys")
        return super().setdefault(key, default)


class _PythonDecoder(json.JSONDecoder):
    def __init__(self, memo: _KeyMemo, **options: Any) -> None:
        super().__init__(**options)
        self.memo = memo
        self.scan_once = json.scanner.py_make_scanner(self)  # type: ignore[attr-defined]


def _check_depth(value: Any, field: str, settings: Settings) -> None:
    level = [value]
    for _ in range(settings.max_json_depth + 1):
        containers = [node for node in level if type(node) in (dict, list)]
        if not containers:
            return
        level = [
            child
            for node in containers
            for child in (node.values() if type(node) is dict else node)
        ]
    raise _make_depth_error(field, settings)


def _make_depth_error(field: str, settings: Settings) -> RequestError:
    return make_limit_error(field, "JSON nested too deeply", settings, "max_json_depth")


def _make_string_error(field: str, quote_index: int) -> RequestError:
    return RequestError(
        f"{field}: not valid JSON: the string at byte {quote_index:,} is unterminated, or contains "
        "an invalid escape sequence or a control character"
    )


def _make_size_error(field: str, limit: int, unit: str) -> RequestError:
    return RequestError(
        f"{field}: more than {limit:,} {unit}; send less, or raise the `max_text_chars` setting"
    )
