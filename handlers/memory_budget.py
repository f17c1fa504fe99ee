"""The host memory that all requests share."""

import itertools
import threading
import time
from bisect import insort
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import psutil

from handlers.errors import OverloadedError, RequestCancelledError, RequestError
from handlers.heap_trimmer import start_heap_trimmer
from handlers.resources import get_memory_limit
from handlers.settings import MIB, Settings

# The share of the unused memory that requests may reserve. By default a CPU KV cache takes up to
# half, and the remainder covers activations and allocator fragmentation.
BUDGET_FRACTION = 0.4
FRACTION_BESIDE_KV_CACHE = 0.8  # matters only if `kv_cache_tokens` takes more than half
MIN_BUDGET_BYTES = 64 * MIB
# Requests that need at most this share have headroom beyond the capacity, so that large requests
# cannot lock them out.
SMALL_REQUEST_FRACTION, HEADROOM_FRACTION = 0.005, 0.1
SPARE_FRACTION = 0.5  # optional memory is granted only while less than this is reserved
TRIM_FRACTION = 0.25  # the heap is trimmed each time that this much has been released
RELEASE_GRACE_S = 0.25  # the time that a rejected request gets to release its memory


@dataclass(eq=False)
class Account:
    """One request's share of a budget. Guarded by the budget's lock."""

    arrival_index: int
    num_bytes: int = 0
    is_cancelled: bool = False


@dataclass(eq=False)
class _Waiter:
    account: Account
    num_bytes: int
    deadline: float
    wakeup: threading.Event
    is_granted: bool = False


class MemoryBudget:
    """Counts reserved bytes. Thread-safe. Requests use it through `RequestScope`.

    A reservation that fits is granted at once, so a large waiting request never blocks a small
    one. Released bytes go to the oldest waiting request that they satisfy. In a deadlock, the
    newest waiting request that holds memory is rejected.
    """

    def __init__(
        self,
        capacity_bytes: int,
        timeout_s: float = 10,
        trim_heap: Callable[[], None] = lambda: None,
    ) -> None:
        self._trim_heap, self._untrimmed_bytes = trim_heap, 0
        self.capacity_bytes, self.timeout_s = capacity_bytes, timeout_s
        self.reserved_bytes = 0
        self._waiters: list[_Waiter] = []  # oldest request first
        self._blocked_accounts: list[Account] = []
        self._arrival_indices = itertools.count()
        # The garbage collector can run a finalizer that releases memory on a thread that is in
        # the middle of an update. Such a call is deferred until that update ends.
        self._lock = threading.RLock()
        self._is_updating = False
        self._deferred_calls: list[Callable[[], None]] = []

    @property
    def num_waiting(self) -> int:
        return len(self._waiters)

    def has_spare_bytes(self, num_bytes: int) -> bool:
        """Whether memory that only saves time, such as a prefetch, may take `num_bytes`."""
        return self.reserved_bytes + num_bytes <= self.capacity_bytes * SPARE_FRACTION

    def open_account(self) -> Account:
        return Account(next(self._arrival_indices))

    def split_account(self, account: Account, num_bytes: int) -> Account:
        """Move `num_bytes` of `account` to a new account."""
        with self._lock_for_update():
            num_bytes = min(num_bytes, account.num_bytes)
            account.num_bytes -= num_bytes
            return Account(account.arrival_index, num_bytes)

    def acquire(self, account: Account, num_bytes: int, field: str, *, wait: bool) -> None:
        with self._lock:  # the common case, which a finalizer may safely interrupt
            if self._can_grant(account, num_bytes) and not account.is_cancelled:
                self._add_bytes(account, num_bytes)
                return
        with self._lock_for_update():
            if account.is_cancelled:
                raise RequestCancelledError
            if (total_bytes := account.num_bytes + num_bytes) > self.capacity_bytes:
                raise RequestError(
                    f"{field}: the request needs {total_bytes:,} bytes of memory, but the limit is "
                    f"{self.capacity_bytes:,}; send less, or raise `memory_budget_bytes`"
                )
            waiter = self._add_waiter(account, num_bytes) if wait else None
        if waiter and self._wait_for_grant(waiter):
            return
        if account.is_cancelled:
            raise RequestCancelledError
        raise OverloadedError(
            f"the server is overloaded: {field} needs {num_bytes:,} bytes of memory, and "
            f"other requests hold memory_budget_bytes={self.capacity_bytes}; retry later"
        )

    def release(self, account: Account, num_bytes: int) -> None:
        with self._lock:
            if self._is_updating:
                self._deferred_calls.append(partial(self.release, account, num_bytes))
                return
            # A closed account has already released everything. No finalizer can run between
            # these statements, because they call nothing.
            num_bytes = num_bytes if num_bytes < account.num_bytes else account.num_bytes
            account.num_bytes -= num_bytes
            self.reserved_bytes -= num_bytes
            self._untrimmed_bytes += num_bytes
            if self._untrimmed_bytes >= self.capacity_bytes * TRIM_FRACTION:
                self._untrimmed_bytes = 0
                self._trim_heap()
            if self._waiters:
                with self._lock_for_update():
                    self._update_waiters()

    def cancel_account(self, account: Account) -> None:
        account.is_cancelled = True
        self.release(account, 0)  # wakes its waiters

    @contextmanager
    def mark_blocked(self, account: Account) -> Iterator[None]:
        """Declare that `account` waits for other requests, so it cannot release its memory."""
        with self._lock_for_update():
            self._blocked_accounts.append(account)
            self._update_waiters()
        try:
            yield
        finally:
            with self._lock_for_update():
                self._blocked_accounts.remove(account)

    @contextmanager
    def _lock_for_update(self) -> Iterator[None]:
        with self._lock:
            self._is_updating = True
            try:
                yield
            finally:
                self._is_updating = False
                while self._deferred_calls:
                    self._deferred_calls.pop()()

    def _can_grant(self, account: Account, num_bytes: int) -> bool:
        is_small = account.num_bytes + num_bytes <= self.capacity_bytes * SMALL_REQUEST_FRACTION
        limit_bytes = self.capacity_bytes * (1 + is_small * HEADROOM_FRACTION)
        return self.reserved_bytes + num_bytes <= limit_bytes

    def _add_bytes(self, account: Account, num_bytes: int) -> None:
        account.num_bytes += num_bytes
        self.reserved_bytes += num_bytes

    def _add_waiter(self, account: Account, num_bytes: int) -> _Waiter:
        waiter = _Waiter(account, num_bytes, time.monotonic() + self.timeout_s, threading.Event())
        insort(self._waiters, waiter, key=lambda other: other.account.arrival_index)
        self._update_waiters()
        return waiter

    def _wait_for_grant(self, waiter: _Waiter) -> bool:
        max_deadline = waiter.deadline + self.timeout_s
        try:
            while not waiter.wakeup.wait(min(waiter.deadline, max_deadline) - time.monotonic()):
                with self._lock_for_update():
                    is_expired = time.monotonic() >= min(waiter.deadline, max_deadline)
                    if is_expired and not waiter.wakeup.is_set():
                        self._reject_waiter(waiter)
        finally:
            with self._lock_for_update():
                if not waiter.wakeup.is_set():  # interrupted by a signal
                    self._remove_waiter(waiter)
        return waiter.is_granted

    def _update_waiters(self) -> None:
        for waiter in list(self._waiters):
            if waiter.account.is_cancelled:
                self._remove_waiter(waiter)
            elif self._can_grant(waiter.account, waiter.num_bytes):
                self._add_bytes(waiter.account, waiter.num_bytes)
                waiter.is_granted = True
                self._remove_waiter(waiter)
        while victim := self._find_deadlock_victim():
            self._reject_waiter(victim)

    def _find_deadlock_victim(self) -> _Waiter | None:
        """Return a waiter to reject if none could proceed after every running request finished."""
        if not self._waiters:
            return None
        accounts = {waiter.account for waiter in self._waiters}.union(self._blocked_accounts)
        free_bytes = self.capacity_bytes - sum(account.num_bytes for account in accounts)
        if any(waiter.num_bytes <= free_bytes for waiter in self._waiters):
            return None
        holders = [waiter for waiter in self._waiters if waiter.account.num_bytes]
        return holders[-1] if holders else None

    def _reject_waiter(self, waiter: _Waiter) -> None:
        self._remove_waiter(waiter)
        if waiter.account.num_bytes:
            # Its memory may satisfy the others, so they must not time out at the same moment.
            grace_deadline = time.monotonic() + RELEASE_GRACE_S
            for other in self._waiters:
                other.deadline = max(other.deadline, grace_deadline)

    def _remove_waiter(self, waiter: _Waiter) -> None:
        self._waiters.remove(waiter)
        waiter.wakeup.set()


def create_memory_budget(settings: Settings, kv_cache_bytes: int = 0) -> MemoryBudget:
    """Size the budget from the memory that the loaded model leaves unused.

    `kv_cache_bytes` is host memory that is allocated but not yet resident.
    """
    unused_bytes = get_memory_limit() - psutil.Process().memory_info().rss
    beside_kv_cache = (unused_bytes - kv_cache_bytes) * FRACTION_BESIDE_KV_CACHE
    capacity_bytes = max(
        int(min(unused_bytes * BUDGET_FRACTION, beside_kv_cache)), MIN_BUDGET_BYTES
    )
    return MemoryBudget(
        settings.memory_budget_bytes or capacity_bytes,
        settings.memory_timeout_s,
        start_heap_trimmer(),
    )
