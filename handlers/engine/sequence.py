"""One prompt with the completion generated so far, and its sampling and KV cache state."""

import copy
import hashlib
import itertools
import random
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Self, TypeVar

import numpy as np

from handlers.engine.detokenizer import IncrementalDetokenizer
from handlers.engine.types import FinishReason, GenerationParams, Prompt, Vocabulary
from handlers.layers.kv_cache import BLOCK_SIZE
from handlers.worker.types import SampledToken, SamplingRow, ScheduledChunk

RowType = TypeVar("RowType", bound=SamplingRow)

_sequence_ids = itertools.count()


@dataclass(slots=True)
class KVCacheState:
    block_table: "array[int]" = field(default_factory=lambda: array("q"))
    num_computed_tokens: int = 0  # excludes the chunks of steps in flight
    num_cached_blocks: int = 0  # registered with the prefix cache


class Sequence:
    def __init__(
        self, prompt: Prompt, params: GenerationParams, vocabulary: Vocabulary, salt: bytes
    ) -> None:
        self.id = self.root_id = next(_sequence_ids)  # forks keep `root_id`, the arrival order
        self.params = params
        self.token_ids = _assign_placeholder_ids(prompt)  # confirmed tokens only
        self.prompt_length = len(self.token_ids)
        self.kv_state = KVCacheState()

        # What the step that reaches the end of `token_ids` computes.
        self.num_logits = 1  # rows, counted from the end; 0 while waiting for other beams
        self.draft_token_ids: list[int] = []  # run after `token_ids`
        self.parents: list[int] | None = None  # makes the last token and the draft a tree
        self.draft_states: list[Sequence] = []  # this sequence after each prefix of the draft

        self.sample_index = 0
        self._random = random.Random(f"{params.seed}/0")
        self._uniform_samples: list[float] = []
        self.matcher = params.matcher and params.matcher.copy()
        self.forced_token_ids: list[int] = []  # consumed by the matcher, but not yet output
        self.output_tokens: list[SampledToken] = []
        self.output_texts: list[str] = []
        self.finish_reason: FinishReason | None = None
        self._detokenizer = IncrementalDetokenizer(vocabulary, params.stop)
        self._salt = hashlib.sha256(prompt.cache_salt).digest() + salt
        self._block_hashes: list[bytes] = []

    @property
    def num_generated_tokens(self) -> int:
        return len(self.token_ids) - self.prompt_length

    @property
    def num_tokens_with_draft(self) -> int:
        return len(self.token_ids) + len(self.draft_token_ids)

    @property
    def is_prefilling(self) -> bool:
        return self.kv_state.num_computed_tokens < self.prompt_length

    def count_confirmed_tokens(self, chunk: ScheduledChunk) -> int:
        """The tokens that are valid in the KV cache after `chunk`: no draft token or trie node."""
        if chunk.parents:
            return chunk.end - len(chunk.parents)
        return min(chunk.end, len(self.token_ids))

    def append_output(self, token: SampledToken) -> None:
        """Detokenize a token that is already in `token_ids`, and check the stop conditions."""
        if self.finish_reason:  # a stop string can end the completion among forced tokens
            return
        is_stop_token = token.id in self.params.stop_token_ids
        is_last = len(self.output_tokens) + 1 >= self.params.max_new_tokens
        text = self._detokenizer.decode_next(
            None if is_stop_token else token.id, final=is_stop_token or is_last
        )
        if self._detokenizer.stopped:
            self.finish_reason = "stop_sequence"
        elif is_stop_token:
            self.finish_reason = "eos_token"
        elif is_last:
            self.finish_reason = "length"
        self.output_tokens.append(token)
        self.output_texts.append(text)

    def build_sampling_row(self, row_type: type[RowType], logits_index: int) -> RowType:
        """The row that samples the token after `token_ids`."""
        params = self.params
        row = row_type(
            logits_index,
            params.top_n_tokens if params.needs_logprobs else None,
            self.id,
            params.sampling,
            self.token_ids,
            self.prompt_length,
        )
        if params.sampling.temperature:
            row.uniform_sample = self._get_uniform_sample()
        if self.matcher:
            row.token_bitmask = self.matcher.get_token_bitmask()
        if params.min_new_tokens or params.sampling.no_repeat_ngram_size:
            is_early = self.num_generated_tokens < params.min_new_tokens
            stop_token_ids = list(params.stop_token_ids) if is_early else []
            row.banned_token_ids = list(filter(None, (stop_token_ids, self._find_ngram_repeats())))
        return row

    def clone_sampling_state(self) -> Self:
        """A copy to append tokens to and sample for, but not to detokenize or schedule."""
        clone = copy.copy(self)
        clone.token_ids, clone.draft_states = self.token_ids[:], []
        clone.matcher = self.matcher and self.matcher.copy()
        return clone

    def fork_sequence(self, sample_index: int = 0) -> Self:
        """An independent copy. It has no blocks until the scheduler forks those of `self`."""
        child = self.clone_sampling_state()
        child.id, child.sample_index = next(_sequence_ids), sample_index
        child.kv_state = KVCacheState()
        child.forced_token_ids = self.forced_token_ids[:]
        child.output_tokens, child.output_texts = self.output_tokens[:], self.output_texts[:]
        child._block_hashes, child._detokenizer = self._block_hashes[:], self._detokenizer.copy()
        child._random = random.Random(f"{self.params.seed}/{sample_index}")
        child._uniform_samples = []
        return child

    def get_block_hashes(self, first_block: int, end_block: int) -> list[bytes]:
        """For each full block in that range, a hash of all tokens up to the block's end."""
        for index in range(len(self._block_hashes), end_block):
            token_ids = self.token_ids[index * BLOCK_SIZE : (index + 1) * BLOCK_SIZE]
            parent_hash = self._block_hashes[-1] if index else self._salt
            self._block_hashes.append(hashlib.sha256(parent_hash + token_ids.tobytes()).digest())
        return self._block_hashes[first_block:end_block]

    def iter_ngram_matches(self, start: int = 0) -> Iterator[np.ndarray]:
        """For n = 0, 1, 2...: the indices after earlier occurrences of the last n tokens.

        Only occurrences from index `start` count. Stops at the first n that has none.
        """
        token_ids = np.array(self.token_ids)
        ends, size = np.arange(start, len(token_ids)), 0
        while len(ends):
            yield ends
            size += 1
            ends = ends[1:] if ends[0] - size < start else ends
            ends = ends[token_ids[ends - size] == token_ids[-size]]

    def _get_uniform_sample(self) -> float:
        """The random number of the next token. It depends only on the seed and the position."""
        while len(self._uniform_samples) <= self.num_generated_tokens:
            self._uniform_samples.append(self._random.random())
        return self._uniform_samples[self.num_generated_tokens]

    def _find_ngram_repeats(self) -> list[int]:
        """The tokens that would repeat an n-gram of `no_repeat_ngram_size`."""
        sampling = self.params.sampling
        if not sampling.no_repeat_ngram_size:
            return []
        matches = self.iter_ngram_matches(0 if sampling.penalize_prompt else self.prompt_length)
        ends = next(itertools.islice(matches, sampling.no_repeat_ngram_size - 1, None), ())
        return [token_id for index in ends if (token_id := self.token_ids[index]) >= 0]


def _assign_placeholder_ids(prompt: Prompt) -> "array[int]":
    """Placeholders get negative ids seeded by `mm_hash`, so that block hashes cover the media."""
    token_ids = np.array(prompt.token_ids, np.int64)
    for encoder_input in prompt.encoder_inputs:
        generator = np.random.default_rng(list(encoder_input.mm_hash.encode()))
        for indices in encoder_input.placeholder_ranges:
            token_ids[indices.start : indices.stop] = generator.integers(-(2**63), 0, len(indices))
    return array("q", token_ids.tobytes())
