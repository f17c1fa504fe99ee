"""Runs media encoders in batches and time slices, and stores their embeddings on the device."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from handlers.layers.backends.device import DeviceConfig, get_batch_limits, record_event
from handlers.models.encoder import EncoderGenerator
from handlers.worker.types import EncoderInput, EncoderOutput, ScheduledChunk, SchedulerOutput

NUM_PREPROCESSING_THREADS = 2


@dataclass(eq=False)
class _PendingInput:
    encoder_input: EncoderInput
    preprocessed: Future[Any]
    runs_alone: bool = False  # set after a batch that contained it has failed


class EncoderRunner:
    """The scheduler decides what to encode and what to evict; this class holds the tensors."""

    def __init__(self, device_config: DeviceConfig) -> None:
        self.on_input_ready: Callable[[], None] = lambda: None  # called on any thread
        # Entered while blocked on the device.
        self.release_priority: Callable[[], AbstractContextManager[None]] = nullcontext
        self._device_config = device_config
        self._max_batch_tokens = get_batch_limits(device_config.device).encoder_batch_tokens
        self._embeddings: dict[str, Tensor] = {}
        self._pending: dict[str, _PendingInput] = {}
        # One batch runs at a time, since the memory reserved for the encoder covers one.
        self._batch: list[_PendingInput] = []
        self._generator: EncoderGenerator | None = None
        self._last_event: torch.cuda.Event | None = None
        self._thread_pool = ThreadPoolExecutor(NUM_PREPROCESSING_THREADS, "handlers-preprocess")

    @property
    def has_ready_inputs(self) -> bool:
        return any(pending.preprocessed.done() for pending in self._pending.values())

    def update_states(self, step: SchedulerOutput) -> None:
        for mm_hash in step.freed_mm_hashes:
            self._embeddings.pop(mm_hash, None)
            if pending := self._pending.pop(mm_hash, None):
                pending.preprocessed.cancel()
                pending.encoder_input.inputs = None
        if self._batch and not any(map(self._is_needed, self._batch)):
            self._batch, self._generator = [], None
        for encoder_input in step.encoder_inputs:
            future = encoder_input.inputs or self._thread_pool.submit(encoder_input.preprocess)
            future.add_done_callback(lambda _: self.on_input_ready())
            self._pending[encoder_input.mm_hash] = _PendingInput(encoder_input, future)

    def run_time_slice(self, duration_s: float) -> list[EncoderOutput]:
        """Encode for about `duration_s`, and return the inputs that have finished or failed."""
        deadline, outputs = time.perf_counter() + duration_s, []
        while self.has_ready_inputs:
            try:
                outputs += self._advance_batch()
            except Exception as error:
                outputs += self._handle_batch_error(error)
            # Stay one yield ahead of the device. Otherwise a slice could queue seconds of work.
            previous, self._last_event = self._last_event, record_event(self._device_config.device)
            if previous:
                with self.release_priority():
                    previous.synchronize()
            if time.perf_counter() > deadline:
                break
        return outputs

    def merge_multimodal_embeddings(self, embeddings: Tensor, chunks: list[ScheduledChunk]) -> None:
        """Overwrite the placeholder rows of the chunks' concatenated `embeddings`."""
        first_row = 0
        for chunk in chunks:
            for source in chunk.embedding_slices:
                mm_embeds = self._embeddings[source.mm_hash][source.rows]
                embeddings.narrow(0, first_row + source.offset, len(mm_embeds)).copy_(mm_embeds)
            first_row += len(chunk.token_ids)

    def close(self) -> None:
        self._thread_pool.shutdown(cancel_futures=True)
        self._pending.clear()
        self._embeddings.clear()
        self._batch, self._generator = [], None

    def _select_batch(self) -> list[_PendingInput]:
        """The oldest preprocessed input, and the later ones that fit the token budget."""
        first, *others = (entry for entry in self._pending.values() if entry.preprocessed.done())
        batch, num_tokens = [first], first.encoder_input.num_placeholder_tokens
        for pending in () if first.runs_alone else others:
            total = num_tokens + pending.encoder_input.num_placeholder_tokens
            if total <= self._max_batch_tokens and not pending.runs_alone:
                batch.append(pending)
                num_tokens = total
        return batch

    def _advance_batch(self) -> list[EncoderOutput]:
        """Run the current batch up to its next yield."""
        if self._generator is None:
            self._batch = self._select_batch()
            encode = self._batch[0].encoder_input.encode
            self._generator = encode([pending.preprocessed.result() for pending in self._batch])
        try:
            next(self._generator)
        except StopIteration as stop:
            return self._store_embeddings(self._device_config.to_device(stop.value))
        return []

    def _store_embeddings(self, embeddings: Tensor) -> list[EncoderOutput]:
        parts = embeddings.split([p.encoder_input.num_placeholder_tokens for p in self._batch])
        if len(parts) > 1:  # a view would keep the whole batch in memory
            parts = [part.clone() for part in parts]
        outputs = []
        for pending, part in zip(self._batch, parts, strict=True):
            if self._is_needed(pending):
                mm_hash = self._remove_input(pending)
                self._embeddings[mm_hash] = part
                outputs.append(EncoderOutput(mm_hash, part.nbytes))
        # Round-robin: the remaining inputs of these requests go to the end of the queue.
        served = {pending.encoder_input.request_id for pending in self._batch}
        entries = self._pending.items()
        self._pending = dict(sorted(entries, key=lambda e: e[1].encoder_input.request_id in served))
        self._batch, self._generator = [], None
        return outputs

    def _handle_batch_error(self, error: Exception) -> list[EncoderOutput]:
        """Retry the inputs of a failed batch individually, so that only the offender fails."""
        batch, self._batch, self._generator = self._batch, [], None
        if len(batch) == 1:
            return [EncoderOutput(self._remove_input(batch[0]), error=error)]
        for pending in batch:
            pending.runs_alone = True
        return []

    def _is_needed(self, pending: _PendingInput) -> bool:
        return self._pending.get(pending.encoder_input.mm_hash) is pending

    def _remove_input(self, pending: _PendingInput) -> str:
        pending.encoder_input.inputs = None
        del self._pending[pending.encoder_input.mm_hash]
        return pending.encoder_input.mm_hash
