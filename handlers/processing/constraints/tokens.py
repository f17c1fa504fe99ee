"""Token-level matchers for `allowed_token_ids` and `vocab_list`."""

import copy
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import lru_cache, partial
from typing import Self

import numpy as np

from handlers.errors import RequestError

TokenIds = tuple[int, ...]

# Trie roots: prepended to the token ids of a completion's first word and of its other words.
FIRST_WORD_ROOT, NEXT_WORD_ROOT = (0,), (1,)
MAX_CACHED_PREFIXES = 4096


class TokenSetMatcher:
    def __init__(self, token_ids: Sequence[int], vocab_size: int) -> None:
        if min(token_ids) < 0 or max(token_ids) >= vocab_size:
            raise RequestError(f"allowed_token_ids: token ids must be from 0 to {vocab_size - 1}")
        self._bitmask = _build_bitmask([token_ids], vocab_size)

    def get_token_bitmask(self) -> np.ndarray:
        return self._bitmask

    def accept_token(self, token_id: int) -> list[int]:
        return []

    def copy(self) -> Self:
        return self


class WordMatcher:
    """Allows each word only in its canonical tokenization.

    A grammar would allow every tokenization. A model that samples the article " a" would then be
    forced to complete " and", and one that may not repeat " and" would generate " an" and "d".
    """

    def __init__(
        self,
        first_word_ids: Iterable[TokenIds],
        next_word_ids: Iterable[TokenIds],
        stop_token_ids: Sequence[int],
        vocab_size: int,
    ) -> None:
        # Binary search on a sorted list supports trie lookups with far less memory than a trie.
        self._entries = sorted(FIRST_WORD_ROOT + token_ids for token_ids in first_word_ids)
        self._entries += sorted(NEXT_WORD_ROOT + token_ids for token_ids in next_word_ids)
        self._stop_token_ids, self._vocab_size = stop_token_ids, vocab_size
        # A bound method would form a reference cycle, which delays freeing an evicted list.
        self._get_next_ids = lru_cache(MAX_CACHED_PREFIXES)(partial(_find_next_ids, self._entries))
        # Candidate prefixes of the current word. An entry may start with another entry, so
        # several can be active.
        self._prefixes: set[TokenIds] = {FIRST_WORD_ROOT}
        # Root lookups are the slowest, so cache them here and not on the engine thread.
        for root in (FIRST_WORD_ROOT, NEXT_WORD_ROOT):
            self._get_next_ids(root)

    def get_token_bitmask(self) -> np.ndarray:
        id_groups: list[Sequence[int] | np.ndarray] = list(map(self._get_next_ids, self._prefixes))
        if NEXT_WORD_ROOT in self._prefixes:
            id_groups.append(self._stop_token_ids)
        return _build_bitmask(id_groups, self._vocab_size)

    def accept_token(self, token_id: int) -> list[int]:
        self._extend_prefixes(token_id)
        forced_token_ids = []
        while len(self._prefixes) == 1 and NEXT_WORD_ROOT not in self._prefixes:
            [next_ids] = map(self._get_next_ids, self._prefixes)
            if len(next_ids) > 1:
                break
            forced_token_ids.append(int(next_ids[0]))
            self._extend_prefixes(forced_token_ids[-1])
        return forced_token_ids

    def copy(self) -> Self:
        return copy.copy(self)

    def _extend_prefixes(self, token_id: int) -> None:
        extended = {(*prefix, token_id) for prefix in self._prefixes}
        self._prefixes = {prefix for prefix in extended if len(self._get_next_ids(prefix))}
        if any(_find_lower_bound(self._entries, prefix) == prefix for prefix in extended):
            self._prefixes.add(NEXT_WORD_ROOT)


def _find_next_ids(entries: list[TokenIds], prefix: TokenIds) -> np.ndarray:
    token_ids, entry = [], _find_lower_bound(entries, (*prefix, 0))
    while entry[: len(prefix)] == prefix:
        token_ids.append(entry[len(prefix)])
        entry = _find_lower_bound(entries, (*prefix, token_ids[-1] + 1))
    return np.array(token_ids, dtype=np.int64)


def _find_lower_bound(entries: list[TokenIds], key: TokenIds) -> TokenIds:
    """Return the first entry that is not less than `key`, or () if there is none."""
    index = bisect_left(entries, key)
    return entries[index] if index < len(entries) else ()


def _build_bitmask(id_groups: Iterable[Sequence[int] | np.ndarray], vocab_size: int) -> np.ndarray:
    bits = np.zeros(-(-vocab_size // 32) * 32, dtype=bool)
    for token_ids in id_groups:
        bits[token_ids] = True
    return np.packbits(bits, bitorder="little").view(np.int32)
