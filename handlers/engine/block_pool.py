"""Reference-counted KV cache block pool with hash-based prefix caching and LRU eviction."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence


class BlockPool:
    """A cached block with no references keeps its contents until its memory is needed."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._ref_counts = [0] * num_blocks
        self._free_block_ids = list(reversed(range(num_blocks)))
        self._evictable_blocks: OrderedDict[int, None] = OrderedDict()  # in eviction order
        self._block_ids_by_hash: dict[bytes, int] = {}
        self._hashes_by_block_id: dict[int, bytes] = {}

    @property
    def num_free_blocks(self) -> int:
        return len(self._free_block_ids) + len(self._evictable_blocks)

    def is_shared(self, block_id: int) -> bool:
        return self._ref_counts[block_id] > 1

    def allocate_block(self) -> int:
        if self._free_block_ids:
            block_id = self._free_block_ids.pop()
        else:
            block_id, _ = self._evictable_blocks.popitem(last=False)
            del self._block_ids_by_hash[self._hashes_by_block_id.pop(block_id)]
        self._ref_counts[block_id] = 1
        return block_id

    def acquire_blocks(self, block_ids: Iterable[int]) -> None:
        for block_id in block_ids:
            self._evictable_blocks.pop(block_id, None)
            self._ref_counts[block_id] += 1

    def free_blocks(self, block_ids: Sequence[int]) -> None:
        # In reverse, so that a prefix is evicted after the blocks that follow it.
        for block_id in reversed(block_ids):
            assert self._ref_counts[block_id] > 0, f"block {block_id} was freed twice"
            self._ref_counts[block_id] -= 1
            if self._ref_counts[block_id]:
                continue
            if block_id in self._hashes_by_block_id:
                self._evictable_blocks[block_id] = None
            else:
                self._free_block_ids.append(block_id)

    def count_evictable_blocks(self, block_ids: Iterable[int]) -> int:
        return sum(block_id in self._evictable_blocks for block_id in block_ids)

    def cache_block(self, block_id: int, block_hash: bytes) -> None:
        if block_hash not in self._block_ids_by_hash and block_id not in self._hashes_by_block_id:
            self._block_ids_by_hash[block_hash] = block_id
            self._hashes_by_block_id[block_id] = block_hash

    def get_cached_blocks(self, block_hashes: Iterable[bytes]) -> list[int]:
        """The block ids of the longest cached prefix."""
        block_ids = []
        for block_hash in block_hashes:
            if block_hash not in self._block_ids_by_hash:
                break
            block_ids.append(self._block_ids_by_hash[block_hash])
        return block_ids

    def reset_prefix_cache(self) -> None:
        self._free_block_ids += self._evictable_blocks
        self._evictable_blocks.clear()
        self._block_ids_by_hash.clear()
        self._hashes_by_block_id.clear()
