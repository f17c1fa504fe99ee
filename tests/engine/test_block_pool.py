import random
from collections import Counter

import pytest

from handlers.engine.block_pool import BlockPool


@pytest.mark.parametrize("seed", range(20))
def test_random_operations_keep_ref_counts_consistent_and_leak_nothing(seed):
    rng, pool = random.Random(seed), BlockPool(24)
    block_tables, contents = [], {}
    for _ in range(400):
        action = rng.random()
        if action < 0.45:
            text = bytes(rng.choices(b"ab", k=rng.randint(1, 6)))
            hashes = [text[: end + 1] for end in range(len(text))]
            blocks = pool.get_cached_blocks(hashes)
            assert [contents[block] for block in blocks] == hashes[: len(blocks)]
            if pool.num_free_blocks - pool.count_evictable_blocks(blocks) >= len(hashes) - len(
                blocks
            ):
                pool.acquire_blocks(blocks)
                block_tables.append(blocks)
                for prefix in hashes[len(blocks) :]:
                    block = pool.allocate_block()
                    assert all(block not in table for table in block_tables)
                    blocks.append(block)
                    contents[block] = prefix
                    if rng.random() < 0.8:
                        pool.cache_block(block, prefix)
        elif action < 0.55 and block_tables:
            block_tables.append(rng.choice(block_tables)[:])
            pool.acquire_blocks(block_tables[-1])
        elif action < 0.98 and block_tables:
            pool.free_blocks(block_tables.pop(rng.randrange(len(block_tables))))
        else:
            pool.reset_prefix_cache()
        ref_counts = Counter(block for table in block_tables for block in table)
        assert pool.num_free_blocks == 24 - len(ref_counts)
        assert all(pool.is_shared(block) == (count > 1) for block, count in ref_counts.items())
    for blocks in block_tables:
        pool.free_blocks(blocks)
    assert sorted(pool.allocate_block() for _ in range(24)) == list(range(24))


def test_double_free_raises():
    pool = BlockPool(2)
    pool.free_blocks(blocks := [pool.allocate_block()])
    with pytest.raises(AssertionError):
        pool.free_blocks(blocks)
