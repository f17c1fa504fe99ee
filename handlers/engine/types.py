"""The engine's inputs and outputs."""

from dataclasses import dataclass, field
from typing import Literal, Protocol, Self

import numpy as np

from handlers.worker.types import EncoderInput, SampledToken, SamplingParams

FinishReason = Literal["length", "eos_token", "stop_sequence"]


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]  # the ids inside placeholder ranges are never read
    encoder_inputs: tuple[EncoderInput, ...] = ()
    cache_salt: bytes = b""  # prompts share cached blocks only if their salts are equal


class Vocabulary(Protocol):
    @property
    def token_bytes(self) -> list[bytes]:
        """The bytes of each token id, as decoded in the middle of a text."""

    @property
    def special_ids(self) -> frozenset[int]:
        """Tokens that add no text to a completion."""


class ConstraintMatcher(Protocol):
    """One sequence's state in a constraint. Methods raise `HandlersError` on failure."""

    def get_token_bitmask(self) -> np.ndarray:
        """The allowed next tokens as int32 words: token i is bit i % 32 of word i // 32.

        It covers the whole vocabulary. Stop tokens are allowed where the completion may end.
        """

    def accept_token(self, token_id: int) -> list[int]:
        """Consume a token, then consume and return the tokens that it forces.

        The forced tokens end with a stop token if nothing else can follow.
        """

    def copy(self) -> Self: ...


@dataclass(frozen=True)
class GenerationParams:
    max_new_tokens: int
    stop_token_ids: frozenset[int]
    min_new_tokens: int = 0
    stop: tuple[str, ...] = ()
    sampling: SamplingParams = field(default_factory=SamplingParams)
    seed: int = 0
    logprobs: bool = False
    top_n_tokens: int = 0
    matcher: ConstraintMatcher | None = None  # in its initial state; the engine uses copies
    choices: tuple[tuple[int, ...], ...] = ()  # completions to score, instead of generating
    n: int = 1  # completions to return
    best_of: int = 1  # completions to sample, if more than `n`
    num_beams: int = 1
    length_penalty: float = 1.0

    @property
    def needs_logprobs(self) -> bool:
        return self.logprobs or self.top_n_tokens > 0 or self.best_of > 1


@dataclass(slots=True)
class EngineOutput:
    """New tokens of one of the `n` completions, each with the text that it finalizes."""

    sample_index: int
    tokens: list[SampledToken]
    texts: list[str]
    finish_reason: FinishReason | None = None  # set if the last token ends the completion
    choice_scores: tuple[float, ...] = ()  # with the last token: probabilities that sum to 1
