"""Regex and JSON schema constraints, enforced token by token with llguidance."""

import copy
import json
import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from cachetools import LRUCache, cached
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, regex_to_lark

from handlers.checkpoint import Tokenizer
from handlers.errors import RequestError

# Fixed whitespace makes keys and punctuation forced tokens. These options replace the schema's own
# `x-guidance`, which could tell llguidance to ignore unsupported keywords.
JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
MAX_CACHED_TOKENS = 16_384
PARSER_LIMITS = LLParserLimits(verbose_errors=False)
CONTROL_TOKEN_PREFIX = b"\xff"  # llguidance never matches a token with this prefix as text
# Substring of an llguidance error -> user-facing cause.
ERROR_CAUSES = {
    "lookarounds not supported": "word boundaries and inner anchors are not supported",
    "does not fetch": "a $ref must point into the schema itself",
    "coerce_one_of": "the branches of a oneOf may overlap; anyOf would work",
    "NoExtension": "no text can satisfy it",
}


class GrammarMatcher:
    def __init__(self, matcher: LLMatcher, stop_token_ids: Sequence[int], field: str) -> None:
        self._matcher, self._stop_token_ids, self._field = matcher, stop_token_ids, field
        self._bitmask: np.ndarray | None = None
        self.get_token_bitmask()  # validates the grammar; copies share this initial bitmask

    def get_token_bitmask(self) -> np.ndarray:
        if self._bitmask is None:
            bitmask = self._matcher.compute_bitmask()
            self._raise_if_error()
            self._bitmask = np.frombuffer(bitmask, np.int32)
        return self._bitmask

    def accept_token(self, token_id: int) -> list[int]:
        if token_id in self._stop_token_ids:
            return []
        self._bitmask = None
        self._matcher.consume_token(token_id)
        forced_ids = self._matcher.compute_ff_tokens()
        if forced_ids:
            self._matcher.consume_tokens(forced_ids)
        self._raise_if_error()
        return [*forced_ids, self._stop_token_ids[0]] if self._matcher.is_stopped() else forced_ids

    def copy(self) -> Self:
        clone = copy.copy(self)
        clone._matcher = self._matcher.deep_copy()
        return clone

    def _raise_if_error(self) -> None:
        if self._matcher.is_error():
            raise _make_grammar_error(self._field, _extract_cause(self._matcher.get_error()))


@dataclass(frozen=True)
class _Vocabulary:
    """The tokenizer interface that `TokenizerWrapper` requires."""

    tokens: list[bytes]
    eos_token_id: int
    encode: Callable[[str], list[int]]
    bos_token_id: None = None

    def __call__(self, text: bytes) -> list[int]:
        return self.encode(text.decode())


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, stop_token_ids: list[int]) -> None:
        token_bytes = tokenizer.token_bytes
        control_ids = tokenizer.special_ids | set(stop_token_ids)
        tokens = [
            token_bytes[token_id]
            if token_id < len(token_bytes) and token_id not in control_ids
            else CONTROL_TOKEN_PREFIX + b"<%d>" % token_id
            for token_id in range(vocab_size)
        ]
        # llguidance tokenizes forced text on the engine thread, and a schema repeats its keys.
        cache: LRUCache[Any, list[int]] = LRUCache(MAX_CACHED_TOKENS, lambda ids: len(ids) + 1)
        encode = cached(cache, lock=threading.Lock())(tokenizer.encode_plain)
        vocabulary = _Vocabulary(tokens, stop_token_ids[0], encode)
        self._tokenizer = LLTokenizer(TokenizerWrapper(vocabulary), eos_token=stop_token_ids)
        self._stop_token_ids = stop_token_ids

    def compile_regex(self, pattern: str, leading_space: str, field: str) -> GrammarMatcher:
        if (len(pattern) - len(pattern.rstrip("\\"))) % 2:  # `regex_to_lark` would drop it
            raise _make_grammar_error(field, "the pattern ends in a lone backslash")
        lark_pattern = regex_to_lark(pattern, use_ascii="d")
        lark = f"start: TEXT\nTEXT: {json.dumps(leading_space)} /{lark_pattern}/"
        return self._compile_lark(lark, field)

    def compile_schema(self, source: str, leading_space: str, field: str) -> GrammarMatcher:
        schema = json.loads(source) | {"x-guidance": JSON_OPTIONS}
        lark = f"start: {json.dumps(leading_space)} value\nvalue: %json {json.dumps(schema)}"
        return self._compile_lark(lark, field)

    def _compile_lark(self, lark: str, field: str) -> GrammarMatcher:
        matcher = LLMatcher(self._tokenizer, lark, log_level=0, limits=PARSER_LIMITS)
        return GrammarMatcher(matcher, self._stop_token_ids, field)


def _extract_cause(error: str) -> str:
    """Return the cause in llguidance's `error`, without the grammar source that it quotes."""
    if syntax_error := re.search(r"^error: (.*)", error, re.MULTILINE):
        return syntax_error[1]
    first_line = error.partition("\n")[0]
    for substring, cause in ERROR_CAUSES.items():
        if substring in first_line:
            return cause
    return first_line.partition("JSON schema: ")[2][:200] or "it is malformed or too complex"


def _make_grammar_error(field: str, cause: str) -> RequestError:
    return RequestError(f"{field}: cannot be enforced ({cause}); correct or simplify it")
