"""Groups the chunks of a step into buckets, each of which takes one attention call."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

MAX_FOLDED_QUERIES = 64  # a chunk with more queries gets a bucket of its own
MAX_GATHERED_TOKENS = 131_072
# Costs in units of one attention score of one head, as measured on a CPU.
KEY_COST = 8
CALL_COST = 4096


@dataclass(frozen=True, slots=True)
class ChunkShape:
    num_queries: int
    length: int  # the number of keys, including the chunk's own
    parents: list[int] | None = None  # see `ScheduledChunk.parents`


@dataclass
class AttentionBucket:
    """Adjacent chunks, each padded to `num_queries` queries and `length` keys."""

    first_row: int
    chunks: list[ChunkShape]
    length: int
    num_queries: int

    @classmethod
    def from_chunk(cls, first_row: int, chunk: ChunkShape) -> Self:
        return cls(first_row, [chunk], chunk.length, chunk.num_queries)

    @property
    def rows(self) -> slice:
        num_rows = sum(chunk.num_queries for chunk in self.chunks)
        return slice(self.first_row, self.first_row + num_rows)

    @property
    def has_trees(self) -> bool:
        return bool(self.chunks[0].parents)

    @property
    def cost(self) -> int:
        return len(self.chunks) * _estimate_cost(self.num_queries, self.length)

    def try_add_chunk(self, chunk: ChunkShape) -> bool:
        """Add `chunk` if the padding costs less than a separate attention call."""
        num_chunks = len(self.chunks) + 1
        length = max(self.length, chunk.length)
        num_queries = max(self.num_queries, chunk.num_queries)
        separate_cost = self.cost + CALL_COST + _estimate_cost(chunk.num_queries, chunk.length)
        if (
            self.has_trees != bool(chunk.parents)
            or num_queries > MAX_FOLDED_QUERIES
            or num_chunks * length > MAX_GATHERED_TOKENS
            or num_chunks * _estimate_cost(num_queries, length) > separate_cost
        ):
            return False
        self.chunks.append(chunk)
        self.length, self.num_queries = length, num_queries
        return True


def bucket_chunks(chunks: Iterable[ChunkShape]) -> list[AttentionBucket]:
    buckets: list[AttentionBucket] = []
    row = 0
    for chunk in chunks:
        if not (buckets and buckets[-1].try_add_chunk(chunk)):
            buckets.append(AttentionBucket.from_chunk(row, chunk))
        row += chunk.num_queries
    return buckets


def _estimate_cost(num_queries: int, length: int) -> int:
    return (num_queries + KEY_COST) * length
