"""Scores given completions together, as a token trie in the step that finishes the prompt."""

import math
from array import array
from dataclasses import dataclass, field, replace
from typing import Any

from handlers.engine.groups.sequence_group import SequenceGroup, SequenceScheduler
from handlers.engine.sequence import Sequence
from handlers.worker.types import Row, SampledToken, ScoringRow


@dataclass
class _TokenTrie:
    """Node 0 is the prompt's last token. Choices with a common prefix share nodes."""

    nodes: dict[tuple[int, int], int] = field(default_factory=dict)  # by (parent, token id)
    paths: dict[int, list[int]] = field(default_factory=dict)  # by choice index, from node 0

    def add_choice(self, index: int, token_ids: tuple[int, ...]) -> None:
        path = self.paths[index] = [0]
        for token_id in token_ids:
            path.append(self.nodes.setdefault((path[-1], token_id), len(self.nodes) + 1))


class ChoiceScoringGroup(SequenceGroup):
    """Scores a trie of up to `max_scored_tokens` nodes in each step.

    A longer choice is appended to a sequence of its own, and scored a segment at a time.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        choices, orders = self.params.choices, self.request.choice_orders
        if id(choices) not in orders:  # short choices first; common prefixes adjacent
            orders[id(choices)] = sorted(
                range(len(choices)),
                key=lambda i: (len(choices[i]) > self.max_scored_tokens, choices[i]),
            )
        self._order, self._num_started = orders[id(choices)], 0
        self._stop_token_ids = sorted(self.params.stop_token_ids)
        self._logprobs = array("d", [0.0]) * len(choices)
        self._best: tuple[float, list[SampledToken]] | None = None
        self._trie: _TokenTrie | None = None  # None while a long choice is scored
        self._long_choice_rows: list[list[SampledToken]] = []
        self._prompt_sequence = self.root.fork_sequence()  # never scheduled, and never extended
        self._start_next_choices(self.root)

    def get_sampling_rows(self, sequence: Sequence, logits_index: int) -> list[Row]:
        """For each node, score its children, and the stop tokens if a choice ends there."""
        token_ids: list[list[int]] = [[] for _ in range(sequence.num_logits)]
        if self._trie:
            for parent, token_id in self._trie.nodes:
                token_ids[parent].append(token_id)
            for path in self._trie.paths.values():
                token_ids[path[-1]] += self._stop_token_ids
        else:
            choice = self.params.choices[self._order[self._num_started - 1]]
            for index, row in enumerate(token_ids, len(self._long_choice_rows)):
                row += choice[index : index + 1] or self._stop_token_ids
        return [
            ScoringRow(index, self.params.top_n_tokens, ids)
            for index, ids in enumerate(token_ids, logits_index)
        ]

    def update_from_output(
        self, sequence: Sequence, tokens: list[list[SampledToken]], scheduler: SequenceScheduler
    ) -> None:
        if self._trie:
            self._record_scores(self._trie.paths, tokens)
        else:
            rows, index = self._long_choice_rows, self._order[self._num_started - 1]
            rows += tokens
            if len(rows) <= len(self.params.choices[index]):
                sequence.num_logits = self._append_segment(sequence)
                return
            self._record_scores({index: list(range(len(rows)))}, rows)
        if self._num_started == len(self._order):
            self._finish_with_best_choice()
            return
        if not self._trie:  # the sequence ends with the long choice
            scheduler.remove_sequence(sequence)
            sequence = self._prompt_sequence.fork_sequence()
            scheduler.add_sequence(sequence, self, is_next=True)
        self._start_next_choices(sequence)

    def _start_next_choices(self, sequence: Sequence) -> None:
        """Prepare `sequence`, which holds the prompt alone, for the next trie or long choice."""
        trie = _TokenTrie()
        while self._num_started < len(self._order):
            index = self._order[self._num_started]
            if len(trie.nodes) + len(self.params.choices[index]) > self.max_scored_tokens:
                break
            trie.add_choice(index, self.params.choices[index])
            self._num_started += 1
        sequence.draft_token_ids = [token_id for _, token_id in trie.nodes]
        if trie.paths:
            self._trie, sequence.parents = trie, [-1, *(parent for parent, _ in trie.nodes)]
            sequence.num_logits = 1 + len(trie.nodes)
        else:
            self._trie, sequence.parents, self._long_choice_rows = None, None, []
            self._num_started += 1
            sequence.num_logits = 1 + self._append_segment(sequence)

    def _append_segment(self, sequence: Sequence) -> int:
        """Append the next tokens of the current long choice, and return their number."""
        choice = self.params.choices[self._order[self._num_started - 1]]
        start = sequence.num_generated_tokens
        segment = choice[start : start + self.max_scored_tokens]
        sequence.token_ids.extend(segment)
        return len(segment)

    def _record_scores(self, paths: dict[int, list[int]], rows: list[list[SampledToken]]) -> None:
        scored: list[dict[int, Any]] = [{token.id: token for token in row} for row in rows]
        for index, (*parents, last) in paths.items():
            choice = self.params.choices[index]
            tokens = [scored[node][key] for node, key in zip(parents, choice, strict=True)]
            stops = [scored[last][token_id] for token_id in self._stop_token_ids]
            end_logprob = _logsumexp([token.logprob for token in stops]) if stops else 0.0
            logprob = self._logprobs[index] = sum(token.logprob for token in tokens) + end_logprob
            if self._best is None or logprob > self._best[0]:
                self._best = logprob, tokens + sorted(stops, key=lambda token: -token.logprob)[:1]

    def _finish_with_best_choice(self) -> None:
        assert self._best
        completion, (_, tokens) = self._prompt_sequence, self._best
        completion.params = replace(self.params, max_new_tokens=len(tokens))  # never cut a choice
        for token in tokens:
            completion.append_output(token)
        total = _logsumexp(self._logprobs.tolist())
        self.choice_scores = tuple(math.exp(value - total) for value in self._logprobs)
        self.finish_with_sequences([completion])


def _logsumexp(values: list[float]) -> float:
    largest = max(values)
    if largest == -math.inf:
        return largest
    return largest + math.log(sum(math.exp(value - largest) for value in values))
