"""The engine thread: it alternates the scheduler and the model runner, and delivers outputs."""

import atexit
import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from handlers.engine.encoder_cache import EncoderCacheManager
from handlers.engine.gil_arbiter import GilArbiter
from handlers.engine.groups import (
    BeamSearchGroup,
    ChoiceScoringGroup,
    OutputCallback,
    SamplingGroup,
    SequenceGroup,
)
from handlers.engine.kv_cache_manager import KVCacheManager
from handlers.engine.request_state import RequestState
from handlers.engine.scheduler import Scheduler
from handlers.engine.sequence import Sequence
from handlers.engine.sequence_queues import SequenceQueues
from handlers.engine.speculation import NgramProposer
from handlers.engine.types import GenerationParams, Prompt, Vocabulary
from handlers.errors import GenerationError, HandlersError, RequestError
from handlers.layers.backends.device import get_batch_limits, is_fatal_error, is_out_of_memory
from handlers.layers.kv_cache import BLOCK_SIZE
from handlers.settings import Settings
from handlers.worker.model_runner import ModelRunner
from handlers.worker.sampler import AsyncModelRunnerOutput
from handlers.worker.threads import run_in_temporary_thread
from handlers.worker.types import SchedulerOutput

logger = logging.getLogger(__name__)

MIN_ENCODER_SLICE_S = 0.02
MAX_SCORED_TOKENS = 256  # each takes a row of logits; more choices or forced tokens take more steps


@dataclass(frozen=True)
class SchedulerStats:
    num_running: int
    num_waiting: int
    num_blocks: int
    num_used_blocks: int
    num_steps: int
    num_preemptions: int


class Engine:
    def __init__(
        self,
        model_runner: ModelRunner,
        vocabulary: Vocabulary,
        settings: Settings,
        encoder_memory_bytes: int = 0,
    ) -> None:
        self.on_fatal: Callable[[], None] | None = None
        self.model_runner, self._vocabulary = model_runner, vocabulary
        self.vocab_size = model_runner.vocab_size
        limits = get_batch_limits(model_runner.device_config.device)
        max_step_tokens = settings.max_step_tokens or limits.max_step_tokens
        encoder_bytes = encoder_memory_bytes and encoder_memory_bytes + settings.vector_cache_bytes

        def initialize_kv_cache() -> int:
            with model_runner.enter_inference_mode():
                return model_runner.initialize_kv_cache(settings, max_step_tokens, encoder_bytes)

        num_blocks = run_in_temporary_thread(initialize_kv_cache)
        self.backend_name = model_runner.backend_name
        self._num_slots = num_blocks * BLOCK_SIZE
        self.context_length = min(model_runner.context_length, self._num_slots)

        overlap = model_runner.is_asynchronous if settings.overlap is None else settings.overlap
        self._overlaps_steps = overlap and model_runner.supports_spec_decode
        self.gil_arbiter = GilArbiter(is_enabled=model_runner.is_asynchronous)
        speculates = settings.speculation and model_runner.supports_spec_decode
        self._proposer = NgramProposer(limits.step_overhead_rows) if speculates else None
        kv_cache = KVCacheManager(
            num_blocks, enable_prefix_caching=model_runner.supports_prefix_caching
        )
        self._scheduler = Scheduler(
            SequenceQueues(kv_cache, settings.max_running_sequences),
            EncoderCacheManager(settings.vector_cache_bytes),
            self._proposer,
            max_step_tokens,
        )
        self._max_scored_tokens = min(MAX_SCORED_TOKENS, max(max_step_tokens // 2, 1))

        self._wakeup = threading.Event()
        model_runner.encoder_runner.on_input_ready = self._wakeup.set
        model_runner.encoder_runner.release_priority = self.gil_arbiter.release_priority
        self._input_queue: deque[SequenceGroup] = deque()
        self._abort_queue: deque[SequenceGroup] = deque()
        self._input_lock = threading.Lock()
        self._groups: set[SequenceGroup] = set()
        self._groups_to_notify: dict[SequenceGroup, HandlersError | None] = {}
        self._async_output: AsyncModelRunnerOutput | None = None
        self._is_closed = False
        self._num_steps = 0
        self._thread = threading.Thread(
            target=self._run_busy_loop, name="handlers-engine", daemon=True
        )
        self._thread.start()
        atexit.register(self.close)  # a thread inside torch would abort the exiting interpreter

    def __str__(self) -> str:
        device_config = self.model_runner.device_config
        return (
            f"{self.model_runner.name} decoder on {device_config.device} in {device_config.dtype} "
            f"({self.backend_name}), context {self.context_length}, "
            f"KV cache {self._num_slots} tokens"
        )

    @property
    def is_alive(self) -> bool:
        return not self._is_closed

    def get_stats(self) -> SchedulerStats:
        queues, block_pool = self._scheduler.queues, self._scheduler.queues.kv_cache.block_pool
        return SchedulerStats(
            num_running=min(len(queues.running), self._scheduler.num_scheduled_running),
            num_waiting=len(queues.waiting) + len(self._input_queue),
            num_blocks=block_pool.num_blocks,
            num_used_blocks=block_pool.num_blocks - block_pool.num_free_blocks,
            num_steps=self._num_steps,
            num_preemptions=queues.num_preemptions,
        )

    def validate_request(self, prompt: Prompt, params: GenerationParams) -> None:
        """Reject a request that could never run. An id out of range would be fatal on a GPU."""
        if (token_id := max(prompt.token_ids)) >= self.vocab_size:
            raise RequestError(
                f"inputs: token id {token_id} is out of range for vocab_size={self.vocab_size}"
            )
        length = len(prompt.token_ids) + max(map(len, params.choices), default=0)
        if length > self.context_length:
            raise RequestError(
                f"choices: the prompt and the longest choice have {length} tokens, but the "
                f"context length is {self.context_length}; shorten either"
            )

    def add_request(
        self,
        prompt: Prompt,
        params: GenerationParams,
        on_output: OutputCallback,
        *,
        stream: bool,
        request: RequestState,
    ) -> SequenceGroup:
        """`on_output` gets an error or outputs (after each step if `stream`) on our thread."""
        length = len(prompt.token_ids)
        root = Sequence(prompt, params, self._vocabulary, self.model_runner.get_prefix_salt(length))
        root.get_block_hashes(0, length // BLOCK_SIZE)  # computed here, off the engine thread
        max_scored_tokens = self._max_scored_tokens
        if params.choices:  # a trie must fit in the KV cache beside the prompt
            max_scored_tokens = min(max_scored_tokens, self._num_slots - length)
        arguments = (root, prompt.encoder_inputs, on_output, stream, request, max_scored_tokens)
        group: SequenceGroup
        if params.choices:
            group = ChoiceScoringGroup(*arguments)
        elif params.num_beams > 1:
            group = BeamSearchGroup(*arguments)
        else:
            group = SamplingGroup(*arguments)
            if self._proposer and params.n == params.best_of == 1:
                self._proposer.propose_forced_prefix(root)
        with self._input_lock:
            if self._is_closed:
                raise GenerationError("the engine has stopped")
            self._input_queue.append(group)
        self._wakeup.set()
        return group

    def abort_request(self, group: SequenceGroup) -> None:
        """Stop the work of `group` within a step. Any thread may call it."""
        if not group.is_finished:
            self._abort_queue.append(group)
            self._wakeup.set()

    def close(self) -> None:
        """Fail the unfinished requests, and free the model's memory."""
        self._is_closed = True
        self._wakeup.set()
        self._thread.join()
        atexit.unregister(self.close)

    def _run_busy_loop(self) -> None:
        is_fatal = False
        try:
            while not self._is_closed:
                # The SDPA backend selection is process-wide, so it is not held while idle.
                with self.model_runner.enter_inference_mode():
                    while not self._is_closed and self._run_step():
                        pass
                with self.gil_arbiter.release_priority():
                    self._wakeup.wait()
                self._wakeup.clear()
        except BaseException:
            logger.exception("The engine thread has failed")
            is_fatal = True
        with self._input_lock:
            self._is_closed = True
        for group in (*self._groups, *self._input_queue):
            self._groups_to_notify[group] = GenerationError("the engine has stopped")
        self._send_outputs()
        if is_fatal and self.on_fatal:
            self.on_fatal()
        self.model_runner.close()

    def _run_step(self) -> bool:
        """Run one step and one encoder time slice. Returns False if the engine is idle."""
        started, scheduler = time.perf_counter(), self._scheduler
        num_preemptions = scheduler.queues.num_preemptions
        self._process_input_queue()
        if self._async_output and scheduler.should_wait_for_output:
            self._update_from_output()
            self._process_input_queue()
        step = scheduler.schedule()
        self.model_runner.update_states(step)
        has_progressed = bool(step.chunks or step.freed_mm_hashes or self._async_output)
        if step.chunks:
            self._execute_batch(step)
        if not (step.chunks and self._overlaps_steps):
            self._update_from_output()
            self._send_outputs()
        if self.model_runner.encoder_runner.has_ready_inputs:
            self._run_encoder(max(time.perf_counter() - started, MIN_ENCODER_SLICE_S))
            return True
        return has_progressed or scheduler.queues.num_preemptions > num_preemptions

    def _process_input_queue(self) -> None:
        aborted = [self._abort_queue.popleft() for _ in range(len(self._abort_queue))]
        while self._input_queue:
            self._groups.add(group := self._input_queue.popleft())
            self._scheduler.add_group(group)
        for group in aborted:
            if group in self._groups:
                self._finish_request(group, GenerationError("the request was aborted"))

    def _execute_batch(self, step: SchedulerOutput) -> None:
        """Launch `step`. The previous step's output is processed during its forward pass."""
        try:
            logits = self.model_runner.execute_model(step)
        except Exception as error:
            self._handle_step_error(error)
            return
        self._num_steps += 1
        # Clients are woken only now, so that their threads take the GIL while the device is busy.
        self._send_outputs()
        self._update_from_output()
        rows = self._scheduler.get_sampling_rows()
        try:
            self._async_output = self.model_runner.sample_tokens(logits, rows)
        except Exception as error:
            self._handle_step_error(error)

    def _update_from_output(self) -> None:
        """Wait for the step in flight, if there is one, and apply its output."""
        async_output, self._async_output = self._async_output, None
        if async_output is None:
            return
        with self.gil_arbiter.release_priority():
            async_output.wait_until_ready()
        groups = self._scheduler.update_from_output(async_output.get_output())
        now = time.perf_counter()
        for group in groups:
            if group.error:
                self._fail_request(group, group.error)
                continue
            group.first_token_at = group.first_token_at or now
            if group.is_finished:
                self._finish_request(group, None)
            elif group.stream:
                self._groups_to_notify[group] = None

    def _run_encoder(self, duration_s: float) -> None:
        self._send_outputs()
        for output in self.model_runner.encoder_runner.run_time_slice(duration_s):
            for group in self._scheduler.encoder_cache.update_from_output(output):
                assert output.error
                self._fail_request(group, output.error)

    def _handle_step_error(self, error: Exception) -> None:
        if is_fatal_error(error):
            raise error
        self._update_from_output()
        if group := self._scheduler.retry_individually():
            self._fail_request(group, error)

    def _fail_request(self, group: SequenceGroup, error: Exception) -> None:
        if is_fatal_error(error):
            raise error
        if isinstance(error, HandlersError):
            self._finish_request(group, error)
            return
        logger.error("A request failed in the engine", exc_info=error)
        if is_out_of_memory(error):
            message = "out of memory; send less media or a shorter prompt"
        else:
            message = f"generation failed ({type(error).__name__})"
        self._finish_request(group, GenerationError(message))

    def _finish_request(self, group: SequenceGroup, error: HandlersError | None) -> None:
        self._groups.remove(group)
        self._scheduler.remove_group(group)
        self._groups_to_notify[group] = error

    def _send_outputs(self) -> None:
        groups, self._groups_to_notify = self._groups_to_notify, {}
        for group, error in groups.items():
            try:
                if (group.stream or not error) and (outputs := group.collect_outputs()):
                    group.on_output(outputs)
                if error:
                    group.on_output(error)
            except Exception:
                logger.exception("A request's output callback has failed")
                self.abort_request(group)
