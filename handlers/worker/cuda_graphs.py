"""CUDA graphs for small steps, whose duration would otherwise be kernel launch overhead."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from handlers.layers.backends.buckets import MAX_GATHERED_TOKENS
from handlers.layers.backends.device import stage_on_host
from handlers.layers.forward_batch import NUM_COLUMNS, ForwardBatch
from handlers.worker.types import ScheduledChunk

CAPTURE_SIZES = (1, 2, 4, 8, 16, 24, *range(32, 257, 16))
MAX_BLOCK_TABLE_SIZE = 2**21
MIN_KEY_LENGTH = 256
# In a graph, each row attends on its own, so a chunk reads its keys once for each of its rows.
MAX_REPEATED_KEY_READS = 131_072


@dataclass(frozen=True)
class GraphShape:
    num_rows: int
    key_length: int  # 0 if the attention backend reads the lengths on the device


class CudaGraphRunner:
    """Captures and replays `forward(batch, key_length)`, with one graph for each shape.

    With `pads_keys`, the attention backend needs a static number of keys, so there is a graph
    for each power of two. Those that `capture_common_graphs` omits are captured on first use.
    """

    def __init__(
        self,
        forward: Callable[[ForwardBatch, int], Tensor],
        embed_tokens: Tensor,
        *,
        pads_keys: bool,
    ) -> None:
        self._forward, self._pads_keys = forward, pads_keys
        buffer_size = NUM_COLUMNS * CAPTURE_SIZES[-1] + 1 + MAX_BLOCK_TABLE_SIZE
        self._input_buffer = embed_tokens.new_zeros(buffer_size, dtype=torch.long)
        self._hidden_states = embed_tokens.new_zeros(CAPTURE_SIZES[-1], embed_tokens.shape[1])
        self._memory_pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(embed_tokens.device)
        self._graphs: dict[GraphShape, torch.cuda.CUDAGraph] = {}

    def capture_common_graphs(self, prepare_padding: Callable[[int], np.ndarray]) -> None:
        """`prepare_padding(num_rows)` returns inputs that touch only the null block."""
        # Largest first, so that the smaller graphs reuse its memory in the pool.
        for num_rows in reversed(CAPTURE_SIZES):
            shape = GraphShape(num_rows, MIN_KEY_LENGTH if self._pads_keys else 0)
            self.load_inputs(prepare_padding(num_rows))
            self.replay(shape)

    def find_shape(self, chunks: list[ScheduledChunk]) -> GraphShape | None:
        """The shape of the graph that can run `chunks`, or None if they must run eagerly."""
        num_tokens, num_blocks, num_repeated_reads = len(chunks), 0, 0
        for chunk in chunks:
            num_blocks += len(chunk.block_table)
            if chunk.embedding_slices or chunk.parents:
                return None
            if num_extra_tokens := len(chunk.token_ids) - 1:
                num_tokens += num_extra_tokens
                num_repeated_reads += num_extra_tokens * chunk.end
        if (
            num_tokens > CAPTURE_SIZES[-1]
            or num_blocks > MAX_BLOCK_TABLE_SIZE
            or num_repeated_reads > MAX_REPEATED_KEY_READS
        ):
            return None
        num_rows = next(size for size in CAPTURE_SIZES if size >= num_tokens)
        if not self._pads_keys:
            return GraphShape(num_rows, 0)
        max_length = max(chunk.end for chunk in chunks)
        key_length = max(MIN_KEY_LENGTH, 1 << (max_length - 1).bit_length())
        if num_rows * key_length > MAX_GATHERED_TOKENS:
            return None
        return GraphShape(num_rows, key_length)

    def load_inputs(self, inputs: np.ndarray) -> Tensor:
        """Copy `inputs` into the buffer that all graphs read, and return that buffer."""
        staged = stage_on_host(inputs, self._input_buffer.device)
        return self._input_buffer[: len(inputs)].copy_(staged, non_blocking=True)

    def replay(self, shape: GraphShape) -> Tensor:
        """The hidden states of the loaded inputs. They are valid until the next replay."""
        if shape not in self._graphs:
            self._graphs[shape] = self._capture_graph(shape)
        self._graphs[shape].replay()
        return self._hidden_states

    def _capture_graph(self, shape: GraphShape) -> torch.cuda.CUDAGraph:
        graph, batch = torch.cuda.CUDAGraph(), ForwardBatch.view(self._input_buffer, shape.num_rows)
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            self._forward(batch, shape.key_length)  # loads the kernels; a step is idempotent
            self._stream.synchronize()
            # `torch.cuda.graph` would also run the garbage collector and empty the allocator cache.
            graph.capture_begin(self._memory_pool, capture_error_mode="thread_local")
            try:
                self._hidden_states[: shape.num_rows] = self._forward(batch, shape.key_length)
            finally:
                graph.capture_end()
        return graph
