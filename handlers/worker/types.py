"""The plain data that the scheduler and the model runner exchange. No tensor appears here."""

from array import array
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from handlers.models.encoder import EncoderGenerator

MAX_STEP_LOGITS = 512  # a step takes no further chunk once it has this many rows of logits


@dataclass(eq=False)
class EncoderInput:
    """A media item that fills placeholder ranges. Equal hashes mean equal embeddings."""

    mm_hash: str
    placeholder_ranges: tuple[range, ...]
    preprocess: Callable[[], Any]  # decodes and resizes; never called on the engine thread
    encode: Callable[[list[Any]], EncoderGenerator]  # takes a batch of `preprocess` results
    inputs: Future[Any] | None = None  # the result of `preprocess`, until it has been encoded
    request_id: int = 0  # the encoder runner alternates between requests

    @property
    def num_placeholder_tokens(self) -> int:
        return sum(map(len, self.placeholder_ranges))


@dataclass(frozen=True, slots=True)
class EmbeddingSlice:
    """Rows of an encoder output that replace a chunk's embeddings from `offset` on."""

    offset: int
    mm_hash: str
    rows: slice


@dataclass(slots=True)
class ScheduledChunk:
    """The tokens of one sequence in one step."""

    sequence_id: int
    block_table: "array[int]"  # valid until the next `schedule`
    start: int  # the index of the first token in the sequence
    token_ids: list[int]  # negative for media placeholders
    prompt_length: int
    num_logits: int  # rows of logits to compute, counted from the end
    # If set, the last `len(parents)` tokens form a tree. Each attends to its ancestors and to the
    # tokens before the tree, and none stays cached. The first is the root, with parent -1.
    parents: list[int] | None = None
    embedding_slices: Sequence[EmbeddingSlice] = ()
    # If set, the chunk's one token is the id that the previous step sampled for this sequence.
    # That id is still on the device, and `token_ids` holds a dummy.
    has_pending_token: bool = False

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)


@dataclass
class SchedulerOutput:
    """One step, and the state changes since the previous one. `chunks` may be empty."""

    chunks: list[ScheduledChunk] = field(default_factory=list)
    block_copies: list[tuple[int, int]] = field(default_factory=list)  # (source, target) block ids
    forks: list[tuple[int, int]] = field(default_factory=list)  # (parent, child) sequence ids
    freed_sequence_ids: list[int] = field(default_factory=list)  # finished or preempted
    encoder_inputs: list[EncoderInput] = field(default_factory=list)  # to start encoding
    freed_mm_hashes: list[str] = field(default_factory=list)  # evicted or no longer needed


@dataclass(frozen=True)
class SamplingParams:
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    repetition_penalty: float = 1.0
    penalize_prompt: bool = True  # whether the repetition penalty and n-grams count the prompt
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    no_repeat_ngram_size: int = 0
    logit_bias: Mapping[int, float] = field(default_factory=dict)


@dataclass(slots=True)
class SamplingRow:
    """Requests one token, sampled from a row of the step's logits."""

    logits_index: int
    num_top_logprobs: int | None  # None if the token's own logprob is not needed either
    sequence_id: int
    params: SamplingParams
    token_ids: "array[int]"  # all tokens before the one to sample
    prompt_length: int
    num_draft_tokens: int = 0  # the last of `token_ids`, which are not confirmed
    uniform_sample: float = 0.0  # in [0, 1); selects the token if `params.temperature` is set
    token_bitmask: np.ndarray | None = None  # see `ConstraintMatcher.get_token_bitmask`
    # Applied in order. A list is ignored if it would leave no token.
    banned_token_ids: Sequence[list[int]] = ()


@dataclass(slots=True)
class BeamRow(SamplingRow):
    """Requests the `num_candidates` tokens with the highest processed logprobs."""

    num_candidates: int = 0


@dataclass(slots=True)
class ScoringRow:
    """Requests the logprobs of given tokens."""

    logits_index: int
    num_top_logprobs: int
    token_ids: Sequence[int]


Row = SamplingRow | ScoringRow


class SampledToken(NamedTuple):
    id: int
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()  # the most likely ids here, with their logprobs
    score: float | None = None  # for a `BeamRow`: the logprob after the logits processors


@cache
def get_plain_token(token_id: int) -> SampledToken:
    """A token without logprobs. Sharing these spares the garbage collector an object per token."""
    return SampledToken(token_id)


@dataclass(frozen=True)
class ModelRunnerOutput:
    tokens: list[list[SampledToken] | None]  # for each row; None if its logits are not finite


@dataclass(frozen=True)
class EncoderOutput:
    """The outcome of one `EncoderInput`. Its embeddings stay in the encoder runner."""

    mm_hash: str
    num_bytes: int = 0
    error: Exception | None = None
