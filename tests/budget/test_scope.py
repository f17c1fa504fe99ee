"""Reservations, waiting, deadlocks and cancellation."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from handlers.errors import OverloadedError, RequestCancelledError, RequestError
from handlers.memory_budget import MemoryBudget
from handlers.request_scope import RequestScope
from tests.budget.helpers import create_scope, wait_until


@pytest.fixture
def executor():
    with ThreadPoolExecutor(8) as executor:
        yield executor


def create_holders(sizes, timeout_s=60):
    """Return a budget of 100 bytes, and a scope that holds each of `sizes`."""
    budget = MemoryBudget(100, timeout_s)
    scopes = [RequestScope(budget) for _ in sizes]
    for scope, num_bytes in zip(scopes, sizes, strict=True):
        scope.reserve(num_bytes, "body")
    return budget, scopes


def reserve_and_close(scope, num_bytes):
    with scope:
        scope.reserve(num_bytes, "inputs")


def test_release_and_close_return_the_bytes_once():
    budget, [scope, _] = create_holders([10, 5])
    with scope.reserve(20, "inputs") as reservation:
        reservation.resize(30)
        assert budget.reserved_bytes == 45
    reservation.release()
    assert budget.reserved_bytes == 15
    reservation = scope.reserve(20, "inputs")
    scope.close()
    reservation.release()
    assert budget.reserved_bytes == 5
    with pytest.raises(RequestCancelledError):
        scope.reserve(1, "inputs")


def test_request_that_could_never_fit_is_invalid():
    _, [scope] = create_holders([60])
    with pytest.raises(RequestError, match=r"^inputs: .*101 bytes.*memory_budget_bytes"):
        scope.reserve(41, "inputs")


@pytest.mark.parametrize(("wait", "timeout_s"), [(False, 3600), (True, 0.01)])
def test_exhausted_budget_is_an_overload(wait, timeout_s):
    budget, [_, scope] = create_holders([90, 0], timeout_s)
    with pytest.raises(OverloadedError):
        scope.reserve(20, "inputs", wait=wait)
    assert (budget.reserved_bytes, budget.num_waiting) == (90, 0)


def test_waiter_gets_released_bytes_and_does_not_block_a_small_request(executor):
    budget, [holder, large, small] = create_holders([90, 0, 0])
    future = executor.submit(large.reserve, 80, "inputs")
    wait_until(lambda: budget.num_waiting)
    small.reserve(10, "inputs", wait=False)
    holder.close()
    assert future.result(30).num_bytes == 80


def test_deadlock_rejects_only_the_newest_holder(executor):
    budget, scopes = create_holders([30, 30, 30], timeout_s=3600)
    futures = [executor.submit(reserve_and_close, scope, 35) for scope in scopes]
    errors = [type(future.exception(30)) for future in futures]
    assert errors == [type(None), type(None), OverloadedError]
    assert budget.reserved_bytes == 0


def test_holders_that_time_out_do_not_all_fail(executor):
    _, [_, *scopes] = create_holders([40, 20, 20, 20], timeout_s=0.5)
    futures = [executor.submit(reserve_and_close, scope, 20) for scope in scopes]
    assert sum(future.exception(30) is not None for future in futures) == 1


def test_deadlock_through_a_semaphore_is_detected(executor):
    _, [first, second] = create_holders([40, 40], timeout_s=3600)
    semaphore = threading.Semaphore(1)

    def acquire_semaphore():
        with second.hold_semaphore(semaphore):
            pass

    with pytest.raises(OverloadedError), first.hold_semaphore(semaphore):
        future = executor.submit(acquire_semaphore)
        first.reserve(40, "inputs")
    future.result(30)


def test_cancel_interrupts_waits_and_keeps_the_reservations(executor):
    budget, [_, scope] = create_holders([80, 10], timeout_s=3600)
    futures = [
        executor.submit(scope.reserve, 50, "inputs"),
        executor.submit(scope.hold_semaphore(threading.Semaphore(0)).__enter__),
    ]
    wait_until(lambda: budget.num_waiting)
    scope.cancel()
    assert all(isinstance(future.exception(30), RequestCancelledError) for future in futures)
    assert budget.reserved_bytes == 90


def test_finalizer_may_release_during_an_update(monkeypatch):
    scope, owners = create_scope(100), [threading.Event()]
    scope.reserve(10, "inputs").release_with(owners[0])
    update_waiters = scope.budget._update_waiters
    monkeypatch.setattr(scope.budget, "_update_waiters", lambda: owners.clear() or update_waiters())
    with scope.budget.mark_blocked(scope.budget.open_account()):
        assert (owners, scope.budget.reserved_bytes) == ([], 0)


def test_heap_is_trimmed_after_a_quarter_of_the_budget_is_released():
    trims = []
    scope = RequestScope(MemoryBudget(100, trim_heap=lambda: trims.append(1)))
    for _ in range(7):
        scope.reserve(10, "inputs").release()
    assert len(trims) == 2


def test_small_request_is_served_while_large_ones_hold_the_capacity():
    budget = MemoryBudget(100_000)
    with RequestScope(budget) as large, RequestScope(budget) as small:
        large.reserve(100_000, "inputs")
        small.reserve(500, "inputs", wait=False)
        with pytest.raises(OverloadedError):
            small.reserve(1, "inputs", wait=False)
