"""The memory reservations, cancellation state and client identity of one request."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Self

from handlers.errors import OverloadedError, RequestCancelledError, RequestError
from handlers.memory_budget import Account, MemoryBudget

CANCEL_POLL_INTERVAL_S = 0.1


class Reservation:
    """Reserved bytes, released on leaving a `with` block. Use it from one thread at a time."""

    def __init__(self, budget: MemoryBudget, account: Account, field: str) -> None:
        self._budget, self._account, self._field = budget, account, field
        self.num_bytes = 0

    def resize(self, num_bytes: int, *, wait: bool = True) -> None:
        """Grow or shrink to `num_bytes`. Growing waits and raises like `RequestScope.reserve`."""
        if num_bytes > self.num_bytes:
            self._budget.acquire(self._account, num_bytes - self.num_bytes, self._field, wait=wait)
        elif num_bytes < self.num_bytes:
            self._budget.release(self._account, self.num_bytes - num_bytes)
        self.num_bytes = num_bytes

    def try_resize(self, num_bytes: int) -> bool:
        """Resize only if the budget has spare memory. Return whether it did."""
        if self._budget.has_spare_bytes(num_bytes - self.num_bytes):
            with suppress(OverloadedError, RequestError):
                self.resize(num_bytes, wait=False)
        return self.num_bytes == num_bytes

    def release_with(self, owner: object) -> None:
        """Release the bytes when `owner` is garbage collected, or when the scope closes."""
        weakref.finalize(owner, self.release).atexit = False

    def transfer_to(self, owner: object) -> None:
        """Move the bytes out of the scope, and release them when `owner` is garbage collected."""
        account = self._budget.split_account(self._account, self.num_bytes)
        weakref.finalize(owner, self._budget.release, account, self.num_bytes).atexit = False
        self.num_bytes = 0

    def release(self) -> None:
        """Return the bytes to the budget. Idempotent."""
        self.resize(0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class RequestScope:
    """Lives from a request's first byte until its response is sent. Thread-safe.

    Requests share cached prompts, media and constraints only if their `client_id` is equal.
    """

    def __init__(self, budget: MemoryBudget, client_id: str = "") -> None:
        self.budget, self.client_id = budget, client_id
        self._account = budget.open_account()
        self._cancel_callbacks: list[Callable[[], None]] = []
        self._callback_lock = threading.RLock()  # a finalizer may call `close`
        self._shared_objects: list[object] = []

    @property
    def is_cancelled(self) -> bool:
        return self._account.is_cancelled

    @property
    def reserved_bytes(self) -> int:
        return self._account.num_bytes

    def reserve(self, num_bytes: int, field: str, *, wait: bool = True) -> Reservation:
        """Reserve `num_bytes` for the request's `field`, before allocating them.

        Raises `RequestError` if the request would exceed the whole budget, `OverloadedError` if
        other requests hold the memory (after `memory_timeout_s`, if `wait` is set), and
        `RequestCancelledError` after `cancel`.
        """
        reservation = Reservation(self.budget, self._account, field)
        reservation.resize(num_bytes, wait=wait)
        return reservation

    def keep_alive(self, shared: object) -> None:
        """Reference `shared`, which several requests may use, until the scope closes."""
        self._shared_objects.append(shared)

    @contextmanager
    def hold_semaphore(self, semaphore: threading.Semaphore) -> Iterator[None]:
        """Acquire `semaphore` for the block. Cancellation interrupts the wait."""
        if not semaphore.acquire(blocking=False):
            with self.budget.mark_blocked(self._account):
                while not semaphore.acquire(timeout=CANCEL_POLL_INTERVAL_S):
                    self.raise_if_cancelled()
        try:
            self.raise_if_cancelled()
            yield
        finally:
            semaphore.release()

    def raise_if_cancelled(self) -> None:
        if self._account.is_cancelled:
            raise RequestCancelledError

    @contextmanager
    def call_on_cancel(self, callback: Callable[[], None]) -> Iterator[None]:
        """Run `callback`, which must not block, if the request is cancelled inside the block."""
        with self._callback_lock:
            self.raise_if_cancelled()
            self._cancel_callbacks.append(callback)
        try:
            yield
        finally:
            with self._callback_lock:
                self._cancel_callbacks.remove(callback)

    def cancel(self) -> None:
        """Interrupt the request's waits, downloads and decoding. Its memory stays reserved."""
        self.budget.cancel_account(self._account)
        with self._callback_lock:
            for callback in self._cancel_callbacks:
                callback()

    def close(self) -> None:
        """Cancel the remaining work and release every reservation. Idempotent."""
        self.cancel()
        self.budget.release(self._account, self.budget.capacity_bytes)
        self._shared_objects.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
