"""Tokenizes client text within the memory budget, and no more of a long text than is needed."""

import re
from collections.abc import Callable

from handlers.errors import RequestError
from handlers.request_scope import RequestScope

Encoder = Callable[[str], list[int]]

TOKENIZER_BYTES_PER_BYTE = 448  # peak memory of `tokenizers` for each byte of UTF-8 text
# Above the average of prose and code, so a prompt that fits the context is rarely longer.
CHARS_PER_TOKEN = 6
WINDOW_CHARS = 16_384
MAX_BOUNDARY_TOKENS = 64  # the tokens that cutting a text may add or change
# The end of a word. Pre-tokenizers split here whatever text precedes it.
WORD_END_PATTERN = re.compile("(?<=[^\\W_])[ \n,.\u3002\uff0c]")


def estimate_tokenizer_bytes(text: str) -> int:
    return TOKENIZER_BYTES_PER_BYTE * (len(text) if text.isascii() else len(text.encode()))


def tokenize_text(text: str, encode: Encoder, scope: RequestScope, field: str) -> list[int]:
    with scope.reserve(estimate_tokenizer_bytes(text), field):
        return encode(text)


def validate_text_length(
    text: str, encode: Encoder, context_length: int, scope: RequestScope
) -> None:
    """Reject a text that is far too long for the context, without tokenizing all of it.

    The length alone proves little, because one token can cover over 100 characters. So the tokens
    of a suspiciously long text are counted in windows, until they fill the context.
    """
    if len(text) <= max(CHARS_PER_TOKEN * context_length, WINDOW_CHARS):
        return
    min_tokens = 0
    for start in range(0, len(text), WINDOW_CHARS):
        token_ids = tokenize_text(text[start : start + WINDOW_CHARS], encode, scope, "inputs")
        min_tokens += len(token_ids) - MAX_BOUNDARY_TOKENS
        if min_tokens >= context_length:
            raise RequestError(
                f"inputs: the prompt has at least {min_tokens} tokens, but the context length is "
                f"{context_length} including the completion; send less text, or set `truncate`"
            )


def tokenize_suffix(
    text: str, encode: Encoder, num_tokens: int, scope: RequestScope, field: str
) -> list[int]:
    """Return ids whose last `num_tokens` equal those of `encode(text)`.

    Tokenizes growing suffixes that start at the end of a word, until two of them agree.
    """
    num_chars = CHARS_PER_TOKEN * (num_tokens + MAX_BOUNDARY_TOKENS)
    previous_start, previous_ids = len(text), None
    while 4 * num_chars < len(text):
        if match := WORD_END_PATTERN.search(text, len(text) - num_chars, previous_start):
            token_ids = tokenize_text(text[match.start() :], encode, scope, field)
            if token_ids[-num_tokens:] == previous_ids:
                return token_ids
            previous_start = match.start()
            has_enough_tokens = len(token_ids) >= num_tokens + MAX_BOUNDARY_TOKENS
            previous_ids = token_ids[-num_tokens:] if has_enough_tokens else None
        num_chars *= 2
    return tokenize_text(text, encode, scope, field)


def tokenize_prefix(
    text: str, encode: Encoder, num_tokens: int, scope: RequestScope, field: str
) -> list[int]:
    """Tokenize a prefix of `text` that has more than `num_tokens` tokens, or else all of it."""
    num_chars = CHARS_PER_TOKEN * (num_tokens + MAX_BOUNDARY_TOKENS)
    while match := WORD_END_PATTERN.search(text, num_chars):
        token_ids = tokenize_text(text[: match.start()], encode, scope, field)
        if len(token_ids) >= num_tokens + MAX_BOUNDARY_TOKENS:
            return token_ids
        num_chars = 2 * match.start()
    return tokenize_text(text, encode, scope, field)
