"""One prompt in the engine, with the sequences that complete it."""

from collections.abc import Callable
from typing import ClassVar, Protocol

from handlers.engine.request_state import RequestState
from handlers.engine.sequence import Sequence
from handlers.engine.types import EngineOutput
from handlers.errors import HandlersError
from handlers.worker.types import EncoderInput, Row, SampledToken

OutputCallback = Callable[[list[EngineOutput] | HandlersError], None]


class SequenceScheduler(Protocol):
    """The scheduler operations that a group may call."""

    def add_sequence(
        self, sequence: Sequence, group: "SequenceGroup", *, is_next: bool
    ) -> None: ...

    def fork_sequence(self, parent: Sequence, child: Sequence) -> None: ...

    def remove_sequence(self, sequence: Sequence) -> None: ...


class SequenceGroup:
    """Other threads may read `num_cached_tokens` and `first_token_at`."""

    accepts_drafts: ClassVar[bool] = False

    def __init__(
        self,
        root: Sequence,
        encoder_inputs: tuple[EncoderInput, ...],
        on_output: OutputCallback,
        stream: bool,
        request: RequestState,
        max_scored_tokens: int,
    ) -> None:
        """`max_scored_tokens` bounds the given tokens that one sequence scores in one step."""
        self.request, self.max_scored_tokens = request, max_scored_tokens
        self.sequences: set[Sequence] = set()  # those that are waiting or running
        self.num_pending_forks = 0  # the sequences that the prompt's step will add
        self.root, self.encoder_inputs, self.params = root, encoder_inputs, root.params
        self.on_output, self.stream = on_output, stream
        self.output_sequences: list[Sequence] = []  # the `n` completions, once they are known
        self.choice_scores: tuple[float, ...] = ()
        self._num_collected_tokens = [0] * self.params.n
        self.error: Exception | None = None
        self.num_cached_tokens = 0
        self.first_token_at: float | None = None
        self.is_started = self.is_finished = False

    def can_schedule_ahead(self, sequence: Sequence) -> bool:
        """Whether the next step may run the token that is being sampled for `sequence`."""
        return False

    def get_sampling_rows(self, sequence: Sequence, logits_index: int) -> list[Row]:
        """What to compute from the logits of `sequence`, which start at `logits_index`."""
        raise NotImplementedError

    def update_from_output(
        self, sequence: Sequence, tokens: list[list[SampledToken]], scheduler: SequenceScheduler
    ) -> None:
        """Advance `sequence`. `tokens` has the result of each row of `get_sampling_rows`."""
        raise NotImplementedError

    def collect_outputs(self) -> list[EngineOutput]:
        """The tokens of `output_sequences` that earlier calls have not returned."""
        outputs = []
        for index, sequence in enumerate(self.output_sequences):
            start, tokens = self._num_collected_tokens[index], sequence.output_tokens
            if start < len(tokens):
                self._num_collected_tokens[index] = len(tokens)
                texts, reason = sequence.output_texts[start:], sequence.finish_reason
                outputs.append(
                    EngineOutput(index, tokens[start:], texts, reason, self.choice_scores)
                )
        return outputs

    def finish_with_sequences(self, ranked: list[Sequence]) -> None:
        """Finish the group with the first `n` of these finished sequences."""
        # A constraint may allow fewer than `n` completions.
        self.output_sequences = [ranked[min(i, len(ranked) - 1)] for i in range(self.params.n)]
        self.is_finished = True
