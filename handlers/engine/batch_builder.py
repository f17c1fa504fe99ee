"""The scheduling policy: which tokens of which sequences run in the next step.

Requests are served in arrival order, after one token for each decoding sequence. Before both, up
to half of a step goes to requests that are much smaller than an earlier one. So a long prompt or
a wide batch neither blocks a small request nor is starved by many.
"""

from collections import defaultdict
from collections.abc import Container
from operator import attrgetter

from handlers.engine.encoder_cache import EncoderCacheManager, get_embedding_slices
from handlers.engine.groups import SequenceGroup
from handlers.engine.request_state import RequestState
from handlers.engine.sequence import Sequence
from handlers.engine.sequence_queues import InFlightStep, SequenceQueues
from handlers.layers.kv_cache import BLOCK_SIZE
from handlers.worker.types import MAX_STEP_LOGITS, ScheduledChunk

MIN_STEP_GROWTH_TOKENS = 256  # about as many as a GPU computes while it reads the weights once


class BatchBuilder:
    def __init__(
        self, queues: SequenceQueues, encoder_cache: EncoderCacheManager, max_step_tokens: int
    ) -> None:
        self._queues, self._encoder_cache = queues, encoder_cache
        self._max_step_tokens = max_step_tokens
        # A request with nothing running that has found no room. No other is admitted before it.
        self._blocked_request: RequestState | None = None

    @property
    def needs_preemption(self) -> bool:
        """Whether the next step would preempt for blocks, which needs no step to be in flight."""
        if not (self._blocked_request and self._blocked_request.waiting):
            return False
        group = self._queues.waiting[next(iter(self._blocked_request.waiting))]
        return self._is_under_share(group, self._find_widest_request().num_running)

    def build_step(self, groups: Container[SequenceGroup], *, isolated: bool) -> InFlightStep:
        """Schedule one sequence of `groups` if `isolated`, or else those of all other groups."""
        queues = self._queues
        self._step, self._groups, self._is_isolated = InFlightStep(), groups, isolated
        self._previous_chunks = queues.in_flight[-1].chunks if queues.in_flight else {}
        self._can_admit = True
        if self._blocked_request not in queues.waiting_requests:
            self._blocked_request = None
        decodes: list[Sequence] = []
        prefills: dict[RequestState, list[Sequence]] = defaultdict(list)
        for sequence, group in queues.running.items():
            if sequence.num_logits and (group in groups) == isolated:
                is_decode = self._count_uncomputed_tokens(sequence) <= 1
                (decodes if is_decode else prefills[group.request]).append(sequence)
        requests = sorted(queues.waiting_requests.union(prefills), key=attrgetter("id"))

        self._max_tokens, self._max_logits = self._max_step_tokens // 2, MAX_STEP_LOGITS // 2
        for request in self._select_small_requests(requests, prefills):
            self._schedule_request(request, prefills[request], is_priority=True)
        self._max_tokens = max(self._max_step_tokens, self._step.num_tokens + self._max_tokens)
        self._max_logits = max(MAX_STEP_LOGITS, self._step.num_logits + self._max_logits)
        self._schedule_running(sorted(decodes, key=attrgetter("root_id")))
        for request in requests:
            self._schedule_request(request, prefills[request], is_priority=False)
        step = self._step
        del self._step, self._previous_chunks  # they would keep finished sequences in memory
        return step

    def _is_full(self) -> bool:
        step = self._step
        return (
            step.num_tokens >= self._max_tokens
            or step.num_logits >= self._max_logits
            or (self._is_isolated and bool(step.chunks))
        )

    def _count_uncomputed_tokens(self, sequence: Sequence) -> int:
        previous = self._previous_chunks.get(sequence)
        if previous and previous.num_logits:
            return 0
        start = previous.end if previous else sequence.kv_state.num_computed_tokens
        return sequence.num_tokens_with_draft - start

    def _select_small_requests(
        self, requests: list[RequestState], prefills: dict[RequestState, list[Sequence]]
    ) -> list[RequestState]:
        """Those with under half the work of an earlier request, or under their share of room."""
        if not requests:
            return []
        max_running = self._find_widest_request().num_running
        sizes: dict[RequestState, int] = {}
        max_size = 0
        for request in requests:
            size = sum(map(self._count_uncomputed_tokens, prefills[request]))
            is_under_share = False
            if first := next(iter(request.waiting), None):
                size += first.num_tokens_with_draft * len(request.waiting)  # an estimate
                is_under_share = self._is_under_share(self._queues.waiting[first], max_running)
            if 2 * size < max_size or is_under_share:
                sizes[request] = size
            max_size = max(max_size, size)
        return sorted(sizes, key=sizes.__getitem__)

    def _find_widest_request(self) -> RequestState:
        requests = (group.request for group in self._queues.running.values())
        return max(requests, key=attrgetter("num_running"), default=RequestState(-1))

    def _is_under_share(self, group: SequenceGroup, max_running: int) -> bool:
        """Whether its request would still be narrower than the widest, with `group` admitted."""
        return group.request.num_running + 1 + group.num_pending_forks < max_running

    def _schedule_request(
        self, request: RequestState, running: list[Sequence], *, is_priority: bool
    ) -> None:
        self._schedule_running(running)
        if self._is_full() or not self._can_admit or self._blocked_request not in (None, request):
            return
        for sequence in list(request.waiting):
            if self._is_full() or (not is_priority and self._outgrows_previous_step()):
                return
            group = self._queues.waiting[sequence]
            if not sequence.num_logits or (group in self._groups) != self._is_isolated:
                continue
            if self._encoder_cache.is_encoding_for(group):
                continue
            prefix = self._queues.kv_cache.get_cached_prefix(sequence)
            if not self._encoder_cache.request_embeddings(group, len(prefix) * BLOCK_SIZE):
                continue
            if not self._admit_sequence(sequence, prefix):
                self._can_admit = is_priority
                self._blocked_request = None if request.num_running else request
                return
            self._blocked_request = None
            self._schedule_confirmed_tokens(sequence, sequence.kv_state.num_computed_tokens)

    def _outgrows_previous_step(self) -> bool:
        """Whether further prompts should wait for the next step.

        The host's work for a step must fit in the duration of the one before it. If large and
        small steps alternated, the device would be idle after each small one.
        """
        if not (in_flight := self._queues.in_flight):
            return False
        return self._step.num_tokens > 2 * in_flight[-1].num_tokens + MIN_STEP_GROWTH_TOKENS

    def _admit_sequence(self, sequence: Sequence, prefix: list[int]) -> bool:
        """Admit `sequence`, preempting from a request that has more than its share if needed."""
        queues, group = self._queues, self._queues.waiting[sequence]
        while not (
            (has_room := queues.has_room_for(group)) and queues.admit_sequence(sequence, prefix)
        ):
            candidates = [other for other in queues.running if other not in self._step.chunks]
            if not candidates or (has_room and queues.in_flight):  # blocks in flight stay in use
                return False
            victim = queues.select_victim(candidates)
            is_fair = self._is_under_share(group, queues.running[victim].request.num_running)
            # Beams that wait for a preempted sibling would never free their blocks.
            is_deadlock = not any(other.num_logits for other in queues.running)
            if not (is_deadlock or (is_fair and not (has_room and group.request.num_running))):
                return False
            queues.preempt_sequence(victim)
        return True

    def _schedule_running(self, sequences: list[Sequence]) -> None:
        """Add the next chunk of each sequence for which it is known and there are blocks."""
        running, chunks = self._queues.running, self._step.chunks
        for sequence in sequences:
            if self._is_full():
                return
            if sequence not in running or sequence in chunks:
                continue
            previous = self._previous_chunks.get(sequence)
            if previous and previous.num_logits:
                self._schedule_pending_token(sequence)
                continue
            start = previous.end if previous else sequence.kv_state.num_computed_tokens
            if self._allocate_slots(sequence, start, sequence.num_tokens_with_draft):
                self._schedule_confirmed_tokens(sequence, start)

    def _allocate_slots(self, sequence: Sequence, start: int, end: int) -> bool:
        """Preempt sequences outside the step until there are blocks. False if there are none."""
        queues = self._queues
        block_copies = queues.next_output.block_copies
        while not queues.kv_cache.allocate_slots(sequence, start, end, block_copies):
            self._can_admit = False
            if queues.in_flight:  # its blocks cannot be freed yet, and it may finish a sequence
                return False
            victim = queues.select_victim(s for s in queues.running if s not in self._step.chunks)
            queues.preempt_sequence(victim)
            if victim is sequence:
                return False
        return True

    def _schedule_pending_token(self, sequence: Sequence) -> None:
        """Add the token that the step in flight samples."""
        if not self._queues.running[sequence].can_schedule_ahead(sequence):
            return
        start, block_table = len(sequence.token_ids), sequence.kv_state.block_table
        # The step in flight writes the last block, so that block is not shared.
        has_slot = start < len(block_table) * BLOCK_SIZE
        if has_slot or self._allocate_slots(sequence, start, start + 1):
            chunk = ScheduledChunk(sequence.id, block_table, start, [0], sequence.prompt_length, 1)
            chunk.has_pending_token = True
            self._step.add_chunk(sequence, chunk)

    def _schedule_confirmed_tokens(self, sequence: Sequence, start: int) -> None:
        """Add the tokens from `start` that fit the token budget, and the draft if all do."""
        block_table, prompt_length = sequence.kv_state.block_table, sequence.prompt_length
        chunk = ScheduledChunk(sequence.id, block_table, start, [], prompt_length, 0)
        end = start + self._max_tokens - self._step.num_tokens
        if end > sequence.num_tokens_with_draft - sequence.num_logits:
            # The rows with logits stay in one chunk. Groups bound them, but not by this budget.
            chunk.token_ids = sequence.token_ids[start:].tolist() + sequence.draft_token_ids
            chunk.num_logits, chunk.parents = sequence.num_logits, sequence.parents
        else:
            chunk.token_ids = sequence.token_ids[start:end].tolist()
        if start < prompt_length:
            group = self._queues.running[sequence]
            chunk.embedding_slices = get_embedding_slices(group, start, chunk.end)
        # Each layer writes the cache before it reads, so this same step can share the blocks.
        self._queues.kv_cache.cache_blocks(sequence, sequence.count_confirmed_tokens(chunk))
        self._step.add_chunk(sequence, chunk)
