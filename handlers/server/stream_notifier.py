"""Notifies streams of new tokens from the engine thread, batching event loop wakeups."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress

# Socket writes compete with the engine for the GIL and a CPU core. A single stream gets each token
# immediately; with more streams, the flush interval grows and tokens are coalesced into fewer
# writes.
FLUSH_INTERVAL_PER_STREAM_S = 0.002
MAX_FLUSH_INTERVAL_S = 0.05


class StreamNotifier:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._lock = threading.Lock()
        self._pending_events: set[asyncio.Event] = set()
        self._is_scheduled = False

    def notify_immediately(self, event: asyncio.Event) -> None:
        self._schedule_callback(event.set)

    def notify_batched(self, event: asyncio.Event) -> None:
        with self._lock:
            self._pending_events.add(event)
            was_scheduled, self._is_scheduled = self._is_scheduled, True
        if not was_scheduled:
            self._schedule_callback(self._flush_events)

    def _schedule_callback(self, callback: Callable[[], None]) -> None:
        with suppress(RuntimeError):  # a closed event loop must not fail the engine thread
            self.loop.call_soon_threadsafe(callback)

    def _flush_events(self) -> None:
        with self._lock:
            events, self._pending_events = self._pending_events, set()
            self._is_scheduled = is_batching = len(events) > 1
        for event in events:
            event.set()
        if is_batching:
            interval_s = min(len(events) * FLUSH_INTERVAL_PER_STREAM_S, MAX_FLUSH_INTERVAL_S)
            self.loop.call_later(interval_s, self._flush_events)
