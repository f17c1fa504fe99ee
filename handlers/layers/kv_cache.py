"""The geometry of the paged KV cache."""

# Attention computes the slot of each token separately, so small blocks add no cost, and a shared
# prefix loses at most three tokens to block alignment.
BLOCK_SIZE = 4


def count_required_blocks(num_tokens: int) -> int:
    return -(-num_tokens // BLOCK_SIZE)
