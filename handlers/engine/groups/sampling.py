"""Greedy or random decoding of one or more samples, with forced tokens and draft verification."""

from statistics import fmean
from typing import Any

from handlers.engine.groups.sequence_group import SequenceGroup, SequenceScheduler
from handlers.engine.sequence import Sequence
from handlers.worker.types import Row, SampledToken, SamplingRow, ScoringRow, get_plain_token


class SamplingGroup(SequenceGroup):
    accepts_drafts = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        # The prompt is computed once. The other samples fork it when the first tokens are sampled.
        self.num_pending_forks = max(self.params.n, self.params.best_of) - 1
        self._samples = [self.root]
        if self.params.best_of <= self.params.n:
            self.output_sequences = self._samples

    def can_schedule_ahead(self, sequence: Sequence) -> bool:
        return not (
            self.num_pending_forks
            or sequence.draft_token_ids
            or sequence.num_generated_tokens + 1 >= self.params.max_new_tokens
            or (sequence.forced_token_ids and not self._samples_after_forced_tokens(sequence))
        )

    def get_sampling_rows(self, sequence: Sequence, logits_index: int) -> list[Row]:
        if self.num_pending_forks:
            forks = map(sequence.fork_sequence, range(1, 1 + self.num_pending_forks))
            self._samples[1:] = forks
            return [self._build_row(sequence, sample, logits_index) for sample in self._samples]
        if sequence.num_logits == 1:
            return [sequence.build_sampling_row(SamplingRow, logits_index)]
        forced_token_ids = sequence.forced_token_ids[: sequence.num_logits]
        rows: list[Row] = [
            ScoringRow(index, self.params.top_n_tokens, (token_id,))
            for index, token_id in enumerate(forced_token_ids, logits_index)
        ]
        if not rows or self._samples_after_forced_tokens(sequence):
            states = (sequence, *sequence.draft_states)
            rows += [self._build_row(sequence, s, logits_index + len(rows)) for s in states]
        return rows

    def update_from_output(
        self, sequence: Sequence, tokens: list[list[SampledToken]], scheduler: SequenceScheduler
    ) -> None:
        samples = [sequence]
        if self.num_pending_forks:
            samples, self.num_pending_forks = self._samples, 0
            for sibling, [token] in zip(samples[1:], tokens[1:], strict=True):
                scheduler.fork_sequence(sequence, sibling)
                self._append_sampled_token(sibling, token)
        if sequence.forced_token_ids:
            self._append_scored_tokens(sequence, tokens)
        elif sequence.draft_states:
            self._append_accepted_tokens(sequence, tokens)
        else:
            self._append_sampled_token(sequence, tokens[0][0])
        for sample in samples:
            if sample.finish_reason:
                scheduler.remove_sequence(sample)
                self.is_finished = all(other.finish_reason for other in self._samples)
        if self.is_finished and len(self._samples) > self.params.n:
            self.finish_with_sequences(sorted(self._samples, key=_get_mean_logprob, reverse=True))

    def _build_row(self, sequence: Sequence, state: Sequence, logits_index: int) -> SamplingRow:
        """The row of `state`, a fork or a draft state, on the device state of `sequence`."""
        num_draft_tokens = len(state.token_ids) - len(sequence.token_ids)
        row = state.build_sampling_row(SamplingRow, logits_index + num_draft_tokens)
        row.sequence_id, row.num_draft_tokens = sequence.id, num_draft_tokens
        return row

    def _append_sampled_token(self, sequence: Sequence, token: SampledToken) -> None:
        """Append `token` and the tokens that the constraint forces after it."""
        sequence.token_ids.append(token.id)
        sequence.append_output(token)
        if sequence.finish_reason or sequence.matcher is None:
            return
        num_remaining = self.params.max_new_tokens - sequence.num_generated_tokens
        forced_token_ids = sequence.matcher.accept_token(token.id)[:num_remaining]
        if self.params.needs_logprobs:
            self._queue_for_scoring(sequence, forced_token_ids)
            return
        sequence.token_ids.extend(forced_token_ids)
        for token_id in forced_token_ids:
            sequence.append_output(get_plain_token(token_id))

    def _append_accepted_tokens(self, sequence: Sequence, tokens: list[list[SampledToken]]) -> None:
        """Append the token of each draft state, for as long as the draft is correct."""
        states = [sequence, *sequence.draft_states]
        sequence.draft_states, sequence.draft_token_ids, sequence.num_logits = [], [], 1
        for state, [token] in zip(states, tokens, strict=True):
            is_correct = state is sequence or state.token_ids == sequence.token_ids
            if sequence.finish_reason or sequence.forced_token_ids or not is_correct:
                break
            self._append_sampled_token(sequence, token)

    def _append_scored_tokens(self, sequence: Sequence, tokens: list[list[SampledToken]]) -> None:
        """Output the forced tokens that the step has scored, and the token after them."""
        num_appended, forced_token_ids = sequence.num_logits - 1, sequence.forced_token_ids
        for [token] in tokens[:num_appended]:
            sequence.append_output(token)
        self._queue_for_scoring(sequence, [])
        if sequence.finish_reason:
            return
        [token] = tokens[num_appended]
        if len(forced_token_ids) == num_appended:
            self._append_sampled_token(sequence, token)
        else:
            sequence.token_ids.append(token.id)
            sequence.append_output(token)
            self._queue_for_scoring(sequence, forced_token_ids[num_appended + 1 :])

    def _queue_for_scoring(self, sequence: Sequence, forced_token_ids: list[int]) -> None:
        """Append as many forced tokens as one step scores. They are output after that step."""
        appended_ids = forced_token_ids[: self.max_scored_tokens]
        sequence.token_ids.extend(appended_ids)
        sequence.forced_token_ids, sequence.num_logits = forced_token_ids, 1 + len(appended_ids)

    def _samples_after_forced_tokens(self, sequence: Sequence) -> bool:
        return (
            len(sequence.forced_token_ids) < sequence.num_logits
            and sequence.token_ids[-1] not in self.params.stop_token_ids
            and sequence.num_generated_tokens < self.params.max_new_tokens
        )


def _get_mean_logprob(sequence: Sequence) -> float:
    return fmean(token.logprob or 0.0 for token in sequence.output_tokens)
