"""Gives the engine thread priority for the GIL while an asynchronous device depends on it.

The engine thread releases the GIL in every torch operator, and then queues for it behind all
runnable threads. A burst of requests could therefore leave the device idle for many steps. Server
threads avoid that by running one at a time, preferably while the engine waits for the device.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

MAX_WAIT_S = 0.01  # for the engine, in one call
MAX_TURN_S = 0.003  # after this, the next thread starts, since the holder may be blocked on I/O
# After each wait, server threads run freely for this fraction of its duration, so that an engine
# that never waits for the device cannot starve them.
MIN_RUN_FRACTION = 0.25


class GilArbiter:
    """Only delays threads, by bounded times; nothing relies on it for mutual exclusion."""

    def __init__(self, *, is_enabled: bool) -> None:
        self._is_enabled = is_enabled
        self._engine_blocked, self._turn_ended = threading.Event(), threading.Event()
        self._turn_ended.set()
        self._queue_lock = threading.Lock()
        self._next_wait_at = 0.0

    @contextmanager
    def release_priority(self) -> Iterator[None]:
        """The engine thread enters this while it is blocked."""
        self._engine_blocked.set()
        try:
            yield
        finally:
            self._engine_blocked.clear()

    def wait_for_engine(self) -> None:
        """Block until the engine thread is blocked, for at most `MAX_WAIT_S`."""
        if not self._is_enabled or self._engine_blocked.is_set():
            return
        if (started_at := time.perf_counter()) >= self._next_wait_at:
            self._engine_blocked.wait(MAX_WAIT_S)
            now = time.perf_counter()
            self._next_wait_at = now + MIN_RUN_FRACTION * (now - started_at)

    @contextmanager
    def take_turn(self) -> Iterator[None]:
        """Run a short CPU-bound section after those of other threads, and after the engine's."""
        turn_ended = threading.Event()
        if self._is_enabled:
            with self._queue_lock:
                self._turn_ended.wait(MAX_TURN_S)
                self.wait_for_engine()
                self._turn_ended = turn_ended
        try:
            yield
        finally:
            turn_ended.set()
