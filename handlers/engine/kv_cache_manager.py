"""Assigns KV cache blocks to sequences: prefix reuse, copy-on-write and prefix registration."""

from array import array
from dataclasses import replace

from handlers.engine.block_pool import BlockPool
from handlers.engine.sequence import KVCacheState, Sequence
from handlers.layers.kv_cache import BLOCK_SIZE, count_required_blocks


class KVCacheManager:
    def __init__(self, num_blocks: int, *, enable_prefix_caching: bool) -> None:
        self.block_pool = BlockPool(num_blocks)
        self._enable_prefix_caching = enable_prefix_caching

    def get_cached_prefix(self, sequence: Sequence) -> list[int]:
        """The cached blocks that `sequence` can start from. Rows with logits are recomputed."""
        num_blocks = (sequence.num_tokens_with_draft - sequence.num_logits) // BLOCK_SIZE
        return self.block_pool.get_cached_blocks(sequence.get_block_hashes(0, num_blocks))

    def allocate_sequence(self, sequence: Sequence, prefix: list[int]) -> bool:
        """Give a waiting sequence `prefix` and blocks for its other tokens, if they are free."""
        pool = self.block_pool
        num_new_blocks = count_required_blocks(sequence.num_tokens_with_draft) - len(prefix)
        if num_new_blocks + pool.count_evictable_blocks(prefix) > pool.num_free_blocks:
            return False
        pool.acquire_blocks(prefix)
        block_table = array("q", prefix + [pool.allocate_block() for _ in range(num_new_blocks)])
        sequence.kv_state = KVCacheState(block_table, len(prefix) * BLOCK_SIZE, len(prefix))
        return True

    def allocate_slots(
        self, sequence: Sequence, start: int, end: int, block_copies: list[tuple[int, int]]
    ) -> bool:
        """Make the slots from `start` to `end` writable, or return False and change nothing.

        A block that is shared with a fork is replaced, and the copy is added to `block_copies`.
        """
        pool, block_table = self.block_pool, sequence.kv_state.block_table
        first = start // BLOCK_SIZE
        is_shared = first < len(block_table) and pool.is_shared(block_table[first])
        num_new_blocks = max(count_required_blocks(end) - len(block_table), 0)
        if not (is_shared or num_new_blocks):
            return True
        if is_shared + num_new_blocks > pool.num_free_blocks:
            return False
        if is_shared:
            source, block_table[first] = block_table[first], pool.allocate_block()
            block_copies.append((source, block_table[first]))
            pool.free_blocks([source])
        block_table.extend(pool.allocate_block() for _ in range(num_new_blocks))
        return True

    def fork_blocks(self, parent: Sequence, child: Sequence) -> None:
        self.block_pool.acquire_blocks(parent.kv_state.block_table)
        child.kv_state = replace(parent.kv_state, block_table=parent.kv_state.block_table[:])

    def cache_blocks(self, sequence: Sequence, num_tokens: int) -> None:
        """Register the full blocks of the first `num_tokens` tokens, which must be confirmed."""
        state, num_blocks = sequence.kv_state, num_tokens // BLOCK_SIZE
        if num_blocks > state.num_cached_blocks and self._enable_prefix_caching:
            block_hashes = sequence.get_block_hashes(state.num_cached_blocks, num_blocks)
            for index, block_hash in enumerate(block_hashes, state.num_cached_blocks):
                self.block_pool.cache_block(state.block_table[index], block_hash)
            state.num_cached_blocks = num_blocks
