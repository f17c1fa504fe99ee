"""The scheduler's state: which sequences wait, which hold KV blocks, and which are in flight."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from handlers.engine.groups import SequenceGroup
from handlers.engine.kv_cache_manager import KVCacheManager
from handlers.engine.request_state import RequestState
from handlers.engine.sequence import KVCacheState, Sequence
from handlers.layers.kv_cache import BLOCK_SIZE
from handlers.worker.types import ScheduledChunk, SchedulerOutput


@dataclass
class InFlightStep:
    """A scheduled step whose output has not been applied."""

    # A sequence is removed from `chunks` to discard its output.
    chunks: dict[Sequence, ScheduledChunk] = field(default_factory=dict)
    logits_indices: dict[Sequence, int] = field(default_factory=dict)
    row_ranges: dict[Sequence, slice] = field(default_factory=dict)  # in the sampling rows
    num_tokens: int = 0
    num_logits: int = 0
    deferred_block_ids: list[int] = field(default_factory=list)  # freed when the step finishes

    def add_chunk(self, sequence: Sequence, chunk: ScheduledChunk) -> None:
        self.chunks[sequence], self.logits_indices[sequence] = chunk, self.num_logits
        self.num_tokens += len(chunk.token_ids)
        self.num_logits += chunk.num_logits


class SequenceQueues:
    def __init__(self, kv_cache: KVCacheManager, max_running: int) -> None:
        self.kv_cache, self.max_running = kv_cache, max_running
        self.running: dict[Sequence, SequenceGroup] = {}
        self.waiting: dict[Sequence, SequenceGroup] = {}  # ordered in `RequestState.waiting`
        self.waiting_requests: set[RequestState] = set()
        self.in_flight: deque[InFlightStep] = deque()
        self.next_output = SchedulerOutput()  # collects the state changes between steps
        self.num_preemptions = 0
        # Room in `running` that an admitted prompt keeps for the forks that it will make.
        self.reserved_forks: dict[Sequence, int] = {}

    def has_room_for(self, group: SequenceGroup) -> bool:
        num_needed = min(1 + group.num_pending_forks, self.max_running)
        return (
            len(self.running) + sum(self.reserved_forks.values()) + num_needed <= self.max_running
        )

    def add_sequence(self, sequence: Sequence, group: SequenceGroup, *, is_next: bool) -> None:
        """Queue `sequence`, before the other waiting sequences of its request if `is_next`."""
        group.sequences.add(sequence)
        self.waiting[sequence], group.request.waiting[sequence] = group, None
        group.request.waiting.move_to_end(sequence, last=not is_next)
        self.waiting_requests.add(group.request)

    def admit_sequence(self, sequence: Sequence, prefix: list[int]) -> bool:
        """Move `sequence` from waiting to running, if there are free blocks for it."""
        if not self.kv_cache.allocate_sequence(sequence, prefix):
            return False
        group = self._pop_sequence(sequence)
        self._add_running(sequence, group)
        if group.num_pending_forks:
            self.reserved_forks[sequence] = group.num_pending_forks
        if not group.is_started:
            group.is_started, group.num_cached_tokens = True, len(prefix) * BLOCK_SIZE
        return True

    def fork_sequence(self, parent: Sequence, child: Sequence) -> None:
        if parent in self.waiting:
            self.add_sequence(child, self.waiting[parent], is_next=True)
            return
        self._add_running(child, self.running[parent])
        self.running[parent].sequences.add(child)
        self.reserved_forks.pop(parent, None)
        self.kv_cache.fork_blocks(parent, child)
        self.next_output.forks.append((parent.id, child.id))

    def remove_sequence(self, sequence: Sequence) -> None:
        self._pop_sequence(sequence).sequences.remove(sequence)
        self._free_sequence(sequence)

    def preempt_sequence(self, sequence: Sequence) -> None:
        self.add_sequence(sequence, self._pop_sequence(sequence), is_next=True)
        self._free_sequence(sequence)
        self.num_preemptions += 1

    def select_victim(self, candidates: Iterable[Sequence]) -> Sequence:
        """The newest sequence of the request that has the most running."""
        return max(candidates, key=lambda s: (self.running[s].request.num_running, s.root_id, s.id))

    def _add_running(self, sequence: Sequence, group: SequenceGroup) -> None:
        self.running[sequence] = group
        group.request.num_running += 1

    def _pop_sequence(self, sequence: Sequence) -> SequenceGroup:
        if group := self.running.pop(sequence, None):
            group.request.num_running -= 1
            self.reserved_forks.pop(sequence, None)
            return group
        group = self.waiting.pop(sequence)
        del group.request.waiting[sequence]
        if not group.request.waiting:
            self.waiting_requests.remove(group.request)
        return group

    def _free_sequence(self, sequence: Sequence) -> None:
        """Discard its chunks in flight, and free its blocks after the last step that reads them."""
        readers = [step for step in self.in_flight if sequence in step.logits_indices]
        for step in readers:
            step.chunks.pop(sequence, None)
        if readers:
            readers[-1].deferred_block_ids += sequence.kv_state.block_table
        else:
            self.kv_cache.block_pool.free_blocks(sequence.kv_state.block_table)
        sequence.kv_state = KVCacheState()
        self.next_output.freed_sequence_ids.append(sequence.id)
