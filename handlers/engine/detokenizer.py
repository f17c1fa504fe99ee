"""Incremental detokenization that holds back partial UTF-8 characters and stop strings."""

import codecs
import copy
from collections.abc import Iterable
from typing import Self

from handlers.engine.types import Vocabulary


def split_partial_match(text: str, patterns: Iterable[str]) -> tuple[str, str]:
    """Split off the longest suffix of `text` that is a proper prefix of one of `patterns`."""
    split_index = len(text)
    for pattern in patterns:
        start = text.find(pattern[0], max(len(text) - len(pattern) + 1, 0), split_index)
        while start >= 0 and not pattern.startswith(text[start:]):
            start = text.find(pattern[0], start + 1, split_index)
        if start >= 0:
            split_index = start
    return text[:split_index], text[split_index:]


class IncrementalDetokenizer:
    def __init__(self, vocabulary: Vocabulary, stop: tuple[str, ...]) -> None:
        self._token_bytes, self._special_ids = vocabulary.token_bytes, vocabulary.special_ids
        self._stop = stop
        self._pending_bytes = b""
        self._pending_text = ""
        self.stopped = False

    def decode_next(self, token_id: int | None, *, final: bool) -> str:
        """The text that this token finalizes, up to a stop string. None adds no token."""
        data = self._pending_bytes
        # The LM head may have more rows than the tokenizer has tokens.
        if token_id is not None and token_id < len(self._token_bytes):
            data += b"" if token_id in self._special_ids else self._token_bytes[token_id]
        text, num_decoded = codecs.utf_8_decode(data, "replace", final)
        self._pending_bytes = data[num_decoded:]
        if not self._stop:
            return text
        text = self._pending_text + text
        if starts := [start for stop in self._stop if (start := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(starts)]
        text, self._pending_text = (text, "") if final else split_partial_match(text, self._stop)
        return text

    def copy(self) -> Self:
        return copy.copy(self)
