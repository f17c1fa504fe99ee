"""Schedules each step and applies its output, without touching a tensor.

With overlap, step N+1 is scheduled while step N's tokens are still on the device:

    schedule(N+1), update_from_output(N), get_sampling_rows(N+1), schedule(N+2), ...

So only the forward pass runs ahead of the host. Sampling always sees confirmed tokens.
"""

from handlers.engine.batch_builder import BatchBuilder
from handlers.engine.encoder_cache import EncoderCacheManager
from handlers.engine.groups import SequenceGroup
from handlers.engine.sequence import KVCacheState, Sequence
from handlers.engine.sequence_queues import SequenceQueues
from handlers.engine.speculation import DraftProposer
from handlers.errors import NonFiniteLogits
from handlers.layers.kv_cache import BLOCK_SIZE
from handlers.worker.types import ModelRunnerOutput, Row, ScheduledChunk, SchedulerOutput

# An overlapped step cannot include the tokens that a constraint forces, which costs the sequence
# one more step. In a batch up to this size, waiting for the host costs less than that.
MAX_SYNCHRONOUS_CONSTRAINED_BATCH = 4


class Scheduler:
    def __init__(
        self,
        queues: SequenceQueues,
        encoder_cache: EncoderCacheManager,
        proposer: DraftProposer | None,
        max_step_tokens: int,
    ) -> None:
        self.queues, self.encoder_cache, self._proposer = queues, encoder_cache, proposer
        self._batch_builder = BatchBuilder(queues, encoder_cache, max_step_tokens)
        self._running, self._in_flight = queues.running, queues.in_flight
        self._block_pool = queues.kv_cache.block_pool
        self.num_scheduled_running = 0  # between steps, new forks can exceed `max_running`
        self._isolated_groups: set[SequenceGroup] = set()

    @property
    def should_wait_for_output(self) -> bool:
        """Whether drafts, forced tokens or a preemption matter more than overlapping a step."""
        if (self._proposer and self._proposer.is_active) or self._batch_builder.needs_preemption:
            return True
        num_sequences = len(self._running) + len(self.queues.waiting)
        is_small_batch = num_sequences <= MAX_SYNCHRONOUS_CONSTRAINED_BATCH
        return is_small_batch and any(sequence.matcher for sequence in self._running)

    def add_group(self, group: SequenceGroup) -> None:
        self.queues.add_sequence(group.root, group, is_next=False)

    def remove_group(self, group: SequenceGroup) -> None:
        for sequence in list(group.sequences):
            self.queues.remove_sequence(sequence)
        self._isolated_groups.discard(group)
        self.encoder_cache.free_references(group)

    def schedule(self) -> SchedulerOutput:
        """The next step. If it has chunks, it is in flight until `update_from_output`."""
        queues, isolated_groups = self.queues, self._isolated_groups
        while len(self._running) > queues.max_running:  # one group can fork more than the limit
            queues.preempt_sequence(queues.select_victim(self._running))
        step = self._batch_builder.build_step(isolated_groups, isolated=bool(isolated_groups))
        if isolated_groups and not step.chunks:
            step = self._batch_builder.build_step(isolated_groups, isolated=False)
        self.num_scheduled_running = len(self._running)
        if step.chunks:
            self._in_flight.append(step)
        output, queues.next_output = queues.next_output, SchedulerOutput()
        output.chunks = list(step.chunks.values())
        self.encoder_cache.flush_changes(output)
        return output

    def get_sampling_rows(self) -> list[Row]:
        """The rows of the only step in flight. A failure is recorded in the group's `error`."""
        [step] = self._in_flight
        rows: list[Row] = []
        for sequence, chunk in step.chunks.items():
            if chunk.num_logits:
                group, start = self._running[sequence], len(rows)
                try:
                    rows += group.get_sampling_rows(sequence, step.logits_indices[sequence])
                except Exception as error:
                    group.error = error
                step.row_ranges[sequence] = slice(start, len(rows))
        return rows

    def update_from_output(self, output: ModelRunnerOutput) -> list[SequenceGroup]:
        """Apply the oldest step in flight. Returns the groups that have new tokens or an error."""
        step = self._in_flight.popleft()
        self._block_pool.free_blocks(step.deferred_block_ids)
        updated: dict[SequenceGroup, None] = {}
        for sequence, chunk in step.chunks.items():
            num_computed_tokens = sequence.count_confirmed_tokens(chunk)
            sequence.kv_state.num_computed_tokens = num_computed_tokens
            if chunk.has_pending_token and num_computed_tokens % BLOCK_SIZE == 0:
                self.queues.kv_cache.cache_blocks(sequence, num_computed_tokens)
        for sequence, rows in step.row_ranges.items():
            group = self._running.get(sequence)
            if group is None or sequence not in step.chunks:  # removed or preempted in flight
                continue
            updated[group] = None
            if not (group.error or group.is_finished):
                try:
                    self._update_sequence(sequence, step.chunks[sequence], output.tokens[rows])
                except Exception as error:
                    group.error = error
        if self._proposer:
            candidates = [
                sequence
                for sequence in step.row_ranges
                if sequence in step.chunks
                and sequence in self._running
                and self._running[sequence].accepts_drafts
            ]
            dry_run = bool(self._in_flight)
            self._proposer.propose_drafts(candidates, len(self._running), dry_run=dry_run)
        return list(updated)

    def retry_individually(self) -> SequenceGroup | None:
        """Handle the failure of the only step in flight, by rescheduling each group alone.

        If the step had a single sequence, returns its group, which caused the failure.
        """
        step = self._in_flight.pop()
        self._block_pool.free_blocks(step.deferred_block_ids)
        self._block_pool.reset_prefix_cache()  # the step has not written what it registered
        groups = [self._running[sequence] for sequence in step.chunks]
        self._isolated_groups.update(groups)
        for sequence in reversed(step.chunks):
            self.queues.preempt_sequence(sequence)
        return groups[0] if len(groups) == len(step.logits_indices) == 1 else None

    def _update_sequence(self, sequence: Sequence, chunk: ScheduledChunk, tokens: list) -> None:
        group, state = self._running[sequence], sequence.kv_state
        if None in tokens:
            self._block_pool.reset_prefix_cache()  # the cached blocks may contain NaN
            raise NonFiniteLogits
        if self._isolated_groups:
            self._isolated_groups.discard(group)
        if group.encoder_inputs and not any(s.is_prefilling for s in group.sequences):
            self.encoder_cache.free_references(group)
        has_draft = bool(sequence.draft_states)
        group.update_from_output(sequence, tokens, self.queues)
        if has_draft:
            state.num_computed_tokens = _count_accepted_tokens(sequence, chunk, state)
        for next_step in self._in_flight:
            next_chunk = next_step.chunks.get(sequence)
            if next_chunk and next_chunk.start + 1 != len(sequence.token_ids):
                del next_step.chunks[sequence]  # forced tokens follow, so its logits are not needed


def _count_accepted_tokens(sequence: Sequence, chunk: ScheduledChunk, state: KVCacheState) -> int:
    """The confirmed tokens, and the draft tokens of `chunk` that have proved correct."""
    count, limit = state.num_computed_tokens, len(sequence.token_ids) - sequence.num_logits
    while count < min(chunk.end, limit):
        if sequence.token_ids[count] != chunk.token_ids[count - chunk.start]:
            break
        count += 1
    return count
