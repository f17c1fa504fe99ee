"""Beam search, with the rules of transformers' `generate` when `early_stopping` is false."""

import math
from dataclasses import dataclass
from typing import Any

from handlers.engine.groups.sequence_group import SequenceGroup, SequenceScheduler
from handlers.engine.sequence import Sequence
from handlers.worker.types import BeamRow, Row, SampledToken, ScoringRow


@dataclass(frozen=True)
class _Candidate:
    score: float
    parent: Sequence
    token: SampledToken


class BeamSearchGroup(SequenceGroup):
    """Collects each beam's best next tokens. Once all are in, the best become the new beams."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.num_pending_forks = self.params.num_beams - 1
        self._beam_scores = {self.root: 0.0}
        self._candidates: list[_Candidate] = []
        self._finished_beams: list[tuple[float, Sequence]] = []
        # Enough for `num_beams` to continue even if every beam can end with every stop token.
        self._num_candidates = max(2, 1 + len(self.params.stop_token_ids)) * self.params.num_beams

    def get_sampling_rows(self, sequence: Sequence, logits_index: int) -> list[Row]:
        if forced := sequence.forced_token_ids:  # one for each step, so the beams stay aligned
            return [ScoringRow(logits_index, self.params.top_n_tokens, forced[:1])]
        row = sequence.build_sampling_row(BeamRow, logits_index)
        row.num_candidates = self._num_candidates
        return [row]

    def update_from_output(
        self, sequence: Sequence, tokens: list[list[SampledToken]], scheduler: SequenceScheduler
    ) -> None:
        for token in tokens[0]:
            score = token.logprob if sequence.forced_token_ids else token.score
            if score is not None and score > -math.inf:
                total = self._beam_scores[sequence] + score
                self._candidates.append(_Candidate(total, sequence, token))
        sequence.num_logits = self.num_pending_forks = 0
        if not any(beam.num_logits for beam in self._beam_scores):
            self._select_beams(scheduler)

    def _select_beams(self, scheduler: SequenceScheduler) -> None:
        num_beams, parents = self.params.num_beams, self._beam_scores
        ranked = sorted(self._candidates, key=lambda candidate: -candidate.score)
        self._beam_scores, self._candidates = {}, []
        for rank, candidate in enumerate(ranked[: self._num_candidates]):
            if len(self._beam_scores) == num_beams:
                break
            beam = _extend_beam(candidate.parent, candidate.token)
            if not beam.finish_reason:
                self._beam_scores[beam] = candidate.score
                scheduler.fork_sequence(candidate.parent, beam)
            elif rank < num_beams:
                self._finished_beams.append((self._normalize_score(candidate.score, beam), beam))
        for parent in parents:
            scheduler.remove_sequence(parent)

        finished = sorted(self._finished_beams, key=lambda pair: -pair[0])[:num_beams]
        self._finished_beams = finished
        worst_score = finished[-1][0] if len(finished) == num_beams else -math.inf
        scores = (self._normalize_score(score, beam) for beam, score in self._beam_scores.items())
        if all(score <= worst_score for score in scores):
            self.finish_with_sequences([beam for _, beam in finished])

    def _normalize_score(self, score: float, beam: Sequence) -> float:
        return score / beam.num_generated_tokens**self.params.length_penalty


def _extend_beam(parent: Sequence, token: SampledToken) -> Sequence:
    beam = parent.fork_sequence()
    beam.num_logits = 1
    beam.token_ids.append(token.id)
    beam.append_output(token)
    if beam.forced_token_ids:
        del beam.forced_token_ids[0]
    elif beam.matcher and not beam.finish_reason:
        beam.forced_token_ids = beam.matcher.accept_token(token.id)
    return beam
