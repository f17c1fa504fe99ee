"""Tracks which media embeddings the encoder runner holds or computes, and which groups use them."""

from collections import Counter, defaultdict

from cachetools import LRUCache

from handlers.engine.groups import SequenceGroup
from handlers.worker.types import EmbeddingSlice, EncoderInput, EncoderOutput, SchedulerOutput

# Embeddings wait on the device for room in the KV cache, so only this many are queued at once.
MAX_PENDING_TOKENS = 16_384


class EncoderCacheManager:
    """Embeddings are kept while a group references them or an LRU cache of `max_bytes` does."""

    def __init__(self, max_bytes: int) -> None:
        self._lru: LRUCache[str, int] = LRUCache(max_bytes, getsizeof=int)  # hash -> bytes
        self._stored: set[str] = set()
        self._pending: dict[str, EncoderInput] = {}
        self._references: dict[SequenceGroup, set[str]] = defaultdict(set)
        self._new_inputs: list[EncoderInput] = []
        self._may_have_unused = False

    def is_encoding_for(self, group: SequenceGroup) -> bool:
        return not self._pending.keys().isdisjoint(self._references.get(group, ()))

    def request_embeddings(self, group: SequenceGroup, start: int) -> bool:
        """Reference the embeddings from token `start` on. Returns whether all are stored."""
        if not group.encoder_inputs:
            return True
        needed = {i.mm_hash for i in group.encoder_inputs if i.placeholder_ranges[-1].stop > start}
        missing = needed - self._stored
        if missing and self._is_queue_full(group.request.id):
            return False
        self._references[group] |= needed
        for item in group.encoder_inputs:
            self._lru.get(item.mm_hash)  # marks it as recently used
            if item.mm_hash in missing and item.mm_hash not in self._pending:
                self._pending[item.mm_hash], item.request_id = item, group.request.id
                self._new_inputs.append(item)
            elif self._pending.get(item.mm_hash) is not item:
                item.inputs = None  # frees the preprocessed pixels
        return not missing

    def free_references(self, group: SequenceGroup) -> None:
        if self._references.pop(group, None):
            self._may_have_unused = True

    def update_from_output(self, output: EncoderOutput) -> list[SequenceGroup]:
        """Record a finished input. If it has failed, return the groups that needed it."""
        del self._pending[output.mm_hash]
        if output.error:
            return [group for group, hashes in self._references.items() if output.mm_hash in hashes]
        self._stored.add(output.mm_hash)
        if output.num_bytes <= self._lru.maxsize:
            self._lru[output.mm_hash] = output.num_bytes
        self._may_have_unused = True
        return []

    def flush_changes(self, step: SchedulerOutput) -> None:
        """Add to `step` the inputs to encode and the embeddings to free."""
        step.encoder_inputs, self._new_inputs = self._new_inputs, []
        if self._may_have_unused:
            self._may_have_unused = False
            unused = (self._stored | self._pending.keys()).difference(
                self._lru, *self._references.values()
            )
            step.freed_mm_hashes = list(unused)
            self._stored -= unused
            for mm_hash in unused:
                self._pending.pop(mm_hash, None)

    def _is_queue_full(self, request_id: int) -> bool:
        """The request with the most pending tokens does not count against the others."""
        num_tokens: Counter[int] = Counter()
        for item in self._pending.values():
            num_tokens[item.request_id] += item.num_placeholder_tokens
        other_counts = [count for key, count in num_tokens.items() if key != request_id]
        return num_tokens.total() - max(other_counts, default=0) >= MAX_PENDING_TOKENS


def get_embedding_slices(group: SequenceGroup, start: int, end: int) -> list[EmbeddingSlice]:
    """The embeddings of the placeholders among the prompt's tokens from `start` to `end`."""
    slices = []
    for item in group.encoder_inputs:
        first_row = 0
        for placeholders in item.placeholder_ranges:
            first, last = max(placeholders.start, start), min(placeholders.stop, end)
            if first < last:
                shift = first_row - placeholders.start
                rows = slice(first + shift, last + shift)
                slices.append(EmbeddingSlice(first - start, item.mm_hash, rows))
            first_row += len(placeholders)
    return slices
