"""Preprocesses media within the concurrency limits and the memory budget, and caches layouts."""

import hashlib
import secrets
import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

from cachetools import LRUCache

from handlers.errors import RequestCancelledError
from handlers.media import MediaItem
from handlers.models.encoder import EncoderGenerator
from handlers.processing.multimodal import (
    MultiModalFeature,
    PlaceholderLayout,
    ProcessedMedia,
    count_tensor_bytes,
)
from handlers.request_scope import RequestScope, Reservation
from handlers.settings import MIB
from handlers.worker.threads import run_in_temporary_thread
from handlers.worker.types import EncoderInput

MAX_CACHED_LAYOUTS = 4096
MAX_PENDING_PLACEHOLDER_TOKENS = 65_536  # limit on preprocessed media that is not yet encoded
# Each kind has its own limit, so that slow decodes never delay an ordinary image.
MAX_CONCURRENT_DECODES = {"image": 4, "large_image": 2, "video": 4, "audio": 4, "document": 4}
MIN_DISCARDED_CONTENT_BYTES = MIB


class _CacheEntry(NamedTuple):
    mm_hash: str
    layout: PlaceholderLayout
    num_input_bytes: int


@dataclass(eq=False)
class _ReservedInputs:
    """The encoder's input. Its memory is reserved until this object is garbage collected."""

    value: Any


@dataclass(eq=False)
class _PreprocessingJob:
    """What a request keeps so that the engine can encode its media, also after a preemption."""

    key: str
    mm_hash: str
    scope: RequestScope
    source: Sequence[MediaItem] | _ReservedInputs  # the files or the pixels, whichever is smaller
    options: Hashable


class MultiModalProcessor:
    """Preprocesses media and caches the layouts by content hash, so a cache hit skips decoding."""

    def __init__(
        self,
        preprocess: Callable[[Sequence[MediaItem], Any], ProcessedMedia],
        encode: Callable[[Any], EncoderGenerator],
    ) -> None:
        self._preprocess, self._encode = preprocess, encode
        self._cache: LRUCache[str, _CacheEntry] = LRUCache(MAX_CACHED_LAYOUTS)
        # Placeholder token count of each preprocessed input that waits for the encoder.
        self._pending_tokens: WeakKeyDictionary[_ReservedInputs, int] = WeakKeyDictionary()
        self._jobs: WeakSet[_PreprocessingJob] = WeakSet()
        self._lock = threading.Lock()  # also guards cache reads, which update the LRU order
        self._decode_semaphores = {
            kind: threading.Semaphore(limit) for kind, limit in MAX_CONCURRENT_DECODES.items()
        }

    def process_items(self, items: Sequence[MediaItem], options: Hashable) -> MultiModalFeature:
        """Return one feature for `items`, which belong to one request.

        `options` must contain every value that affects the embeddings: its `repr` is part of
        `mm_hash`.
        """
        digests = [(item.modality, item.digest) for item in items]
        hash_input = repr((items[0].context.cache_salt, digests, options))
        key = hashlib.sha256(hash_input.encode()).hexdigest()
        with self._lock:
            entry = self._cache.get(key)
        scope, processed = items[0].scope, None
        # A cache hit skips decoding, unless memory is scarce and decoding frees some.
        if entry is None or (
            _is_content_larger(items, entry) and not scope.budget.has_spare_bytes(0)
        ):
            processed = self._preprocess_items(items, options)
            entry = _CacheEntry(key, processed.layout, count_tensor_bytes(processed.inputs))
        with self._lock:
            entry = self._cache.setdefault(key, entry)
            job = _PreprocessingJob(key, entry.mm_hash, scope, items, options)
            self._jobs.add(job)
        encode = partial(_encode_batch, self._encode)
        encoder_input = EncoderInput(entry.mm_hash, (), partial(self._run_job, job), encode)
        if processed is None:
            return MultiModalFeature(entry.layout, encoder_input)

        reservation, num_bytes = scope.reserve(0, items[0].field), entry.num_input_bytes
        inputs = _bind_reservation(processed, reservation)
        if _is_content_larger(items, entry):
            # Keep the pixels for the whole request, and free the file.
            reservation.resize(num_bytes)
            job.source = inputs
        elif not (self._try_add_pending(inputs, entry) and reservation.try_resize(num_bytes)):
            # A small file can decode to many pixels. Discard them; the engine preprocesses the
            # items again when it schedules them.
            return MultiModalFeature(entry.layout, encoder_input)
        encoder_input.inputs = Future()
        encoder_input.inputs.set_result(inputs)
        return MultiModalFeature(entry.layout, encoder_input)

    def _try_add_pending(self, inputs: _ReservedInputs, entry: _CacheEntry) -> bool:
        with self._lock:
            if sum(self._pending_tokens.values()) >= MAX_PENDING_PLACEHOLDER_TOKENS:
                return False
            self._pending_tokens[inputs] = sum(entry.layout.placeholder_lengths)
            return True

    def _preprocess_items(self, items: Sequence[MediaItem], options: Hashable) -> ProcessedMedia:
        kind = "large_image" if any(item.is_large_image for item in items) else items[0].modality
        with items[0].scope.hold_semaphore(self._decode_semaphores[kind]):
            return run_in_temporary_thread(lambda: self._preprocess(items, options))

    def _run_job(self, job: _PreprocessingJob) -> _ReservedInputs:
        """Preprocess for the engine, which shares the result among all requests with this hash."""
        while not isinstance(source := job.source, _ReservedInputs):
            try:
                processed = self._preprocess_items(source, job.options)
                num_bytes = count_tensor_bytes(processed.inputs)
                return _bind_reservation(processed, job.scope.reserve(num_bytes, source[0].field))
            except RequestCancelledError:
                job = self._replace_cancelled_job(job)
        return source

    def _replace_cancelled_job(self, job: _PreprocessingJob) -> _PreprocessingJob:
        with self._lock:
            for other in self._jobs:
                if other.mm_hash == job.mm_hash and not other.scope.is_cancelled:
                    return other
            # The engine is about to fail every request with this hash, so a retry needs a new one.
            if entry := self._cache.get(job.key):
                self._cache[job.key] = entry._replace(mm_hash=secrets.token_hex(32))
        raise RequestCancelledError


def _is_content_larger(items: Sequence[MediaItem], entry: _CacheEntry) -> bool:
    content_bytes = sum(item.num_reserved_bytes for item in items)
    return content_bytes > max(entry.num_input_bytes, MIN_DISCARDED_CONTENT_BYTES)


def _bind_reservation(processed: ProcessedMedia, reservation: Reservation) -> _ReservedInputs:
    inputs = _ReservedInputs(processed.inputs)
    reservation.release_with(inputs)
    return inputs


def _encode_batch(
    encode: Callable[[Any], EncoderGenerator], batch: list[_ReservedInputs]
) -> EncoderGenerator:
    return encode([inputs.value for inputs in batch])
