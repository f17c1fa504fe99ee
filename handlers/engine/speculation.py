"""Speculative decoding by prompt lookup: the draft is what followed the same n-gram earlier.

Each draft position has its own copy of the sequence's sampling state, so one step samples all of
them with the penalties, constraint and random number that separate steps would have used. A
sampled token is kept if the draft before it was correct.
"""

from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from typing import Protocol

import numpy as np

from handlers.engine.sequence import Sequence

MAX_DRAFT_TOKENS = 7  # with the last confirmed token, a row count that has a CUDA graph
MAX_NGRAM_SIZE = 16
# Accepted tokens per sequence that drafts must promise, to pay for a slower step, and to pay for
# not overlapping it as well.
MIN_EXPECTED_TOKENS = 0.2
MIN_EXPECTED_TOKENS_TO_WAIT = 0.75


class DraftProposer(Protocol):
    """Proposes drafts with `set_draft`. The scheduler and `SamplingGroup` verify them."""

    is_active: bool  # whether drafts are profitable now, so that steps should not overlap

    def propose_forced_prefix(self, sequence: Sequence) -> None:
        """Called for a new sequence, before it is scheduled."""

    def propose_drafts(self, sequences: list[Sequence], num_running: int, *, dry_run: bool) -> None:
        """Called for the sequences that have just sampled a token.

        With `dry_run`, their next step is already in flight, and only `is_active` is updated.
        """


class NgramProposer:
    """Proposes only the draft tokens whose acceptance probability pays for their rows.

    A step has a fixed cost of `step_overhead_rows` rows, mostly for reading the weights. The more
    sequences share that cost, the less an accepted token saves.
    """

    def __init__(self, step_overhead_rows: int) -> None:
        self.is_active = False
        self._overhead_rows = step_overhead_rows
        self._cooldown_steps = 0  # in a large batch, the lookup itself is expensive

    def propose_forced_prefix(self, sequence: Sequence) -> None:
        """Let the prefill step also run the tokens with which a constraint must begin."""
        if sequence.matcher:
            mask_bytes = sequence.matcher.get_token_bitmask().view(np.uint8)
            allowed_ids = np.flatnonzero(np.unpackbits(mask_bytes, bitorder="little"))
            if len(allowed_ids) == 1:
                set_draft(sequence, allowed_ids.tolist(), self._overhead_rows)

    def propose_drafts(self, sequences: list[Sequence], num_running: int, *, dry_run: bool) -> None:
        self.is_active = False
        self._cooldown_steps -= 1
        if self._cooldown_steps >= 0 or not sequences or num_running > 2 * self._overhead_rows:
            return
        max_tokens = min(4 * self._overhead_rows // num_running - 1, MAX_DRAFT_TOKENS)
        min_probability = num_running / (num_running + self._overhead_rows)
        drafts = {
            sequence: _look_up_draft(sequence, min_probability)[:max_tokens]
            for sequence in sequences
            if not sequence.forced_token_ids
        }
        expected_tokens = sum(probability for draft in drafts.values() for _, probability in draft)
        expected_tokens /= num_running
        self.is_active = expected_tokens >= MIN_EXPECTED_TOKENS_TO_WAIT
        # With forced tokens, the next step has multi-token chunks in any case.
        has_forced_tokens = not dry_run and any(
            len(sequence.token_ids) > sequence.kv_state.num_computed_tokens + 1
            for sequence in sequences
        )
        if expected_tokens < MIN_EXPECTED_TOKENS and not has_forced_tokens:
            self._cooldown_steps = num_running // 8
        elif not dry_run:
            for sequence, draft in drafts.items():
                set_draft(sequence, (token_id for token_id, _ in draft), max_tokens)


def set_draft(sequence: Sequence, token_ids: Iterable[int], max_tokens: int) -> None:
    """Make the longest valid prefix of `token_ids` the draft, with the tokens that it forces."""
    start, last = len(sequence.token_ids), sequence
    with suppress(Exception):  # a grammar may fail on a path that the completion never takes
        for index, token_id in enumerate(token_ids, start):
            if index < len(last.token_ids):  # the constraint has forced the token at this index
                continue
            state = _extend_draft_state(last, token_id)
            if state is None or len(state.token_ids) > start + max_tokens:
                break
            sequence.draft_states.append(last := state)
    sequence.draft_token_ids = last.token_ids[start:].tolist()
    sequence.num_logits = 1 + len(sequence.draft_token_ids)


def _look_up_draft(sequence: Sequence, min_probability: float) -> list[tuple[int, float]]:
    """The tokens after the longest n-gram match, each with its acceptance probability."""
    matches = list(islice(sequence.iter_ngram_matches(), 1, MAX_NGRAM_SIZE + 1))
    start = matches[-1][-1] if matches else len(sequence.token_ids)
    # A constrained completion is mostly extracted from the prompt, so a match counts for more.
    ngram_size, probability, draft = len(matches) + bool(sequence.matcher), 1.0, []
    for size, token_id in enumerate(
        sequence.token_ids[start : start + MAX_DRAFT_TOKENS], ngram_size
    ):
        probability *= (size - 0.5) / (size + 2)  # fitted to SmolLM2 on ordinary chat prompts
        if probability < min_probability or token_id < 0:
            break
        draft.append((token_id, probability))
    return draft


def _extend_draft_state(sequence: Sequence, token_id: int) -> Sequence | None:
    """The state after `token_id` and its forced tokens. None if it is masked or ends the text."""
    params, (word, bit) = sequence.params, divmod(token_id, 32)
    if sequence.matcher and not int(sequence.matcher.get_token_bitmask()[word]) >> bit & 1:
        return None
    state = sequence.clone_sampling_state()
    state.token_ids.append(token_id)
    if state.matcher:
        state.token_ids.extend(state.matcher.accept_token(token_id))
    is_stop_token = state.token_ids[-1] in params.stop_token_ids
    if is_stop_token or state.num_generated_tokens >= params.max_new_tokens:
        return None
    if state.matcher:
        state.matcher.get_token_bitmask()  # raises here, not while the step's rows are built
    return state
