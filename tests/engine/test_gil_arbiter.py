"""The arbiter orders threads, and never blocks one indefinitely."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from handlers.engine import gil_arbiter
from handlers.engine.gil_arbiter import GilArbiter


def take_empty_turn(arbiter):
    with arbiter.take_turn():
        pass


@pytest.fixture
def pool():
    with ThreadPoolExecutor(2) as pool:
        yield pool


@pytest.fixture
def long_timeouts(monkeypatch):
    monkeypatch.setattr(gil_arbiter, "MAX_WAIT_S", 30)
    monkeypatch.setattr(gil_arbiter, "MAX_TURN_S", 30)


def test_turn_starts_once_the_engine_is_blocked(pool, long_timeouts):
    arbiter = GilArbiter(is_enabled=True)
    turn = pool.submit(take_empty_turn, arbiter)
    assert not wait([turn], 0.05).done
    with arbiter.release_priority():
        turn.result(10)


def test_turn_starts_after_the_previous_one(pool, long_timeouts):
    arbiter = GilArbiter(is_enabled=True)
    with arbiter.release_priority():
        with arbiter.take_turn():
            turn = pool.submit(take_empty_turn, arbiter)
            assert not wait([turn], 0.05).done
        turn.result(10)


def test_busy_engine_and_stalled_turn_do_not_block_other_threads(pool):
    arbiter, has_started = GilArbiter(is_enabled=True), threading.Event()

    def signal_turn():
        with arbiter.take_turn():
            has_started.set()

    with arbiter.take_turn():
        pool.submit(signal_turn)
        assert has_started.wait(10)


def test_disabled_arbiter_never_waits(pool, long_timeouts):
    arbiter = GilArbiter(is_enabled=False)
    with arbiter.take_turn():
        pool.submit(take_empty_turn, arbiter).result(10)
        pool.submit(arbiter.wait_for_engine).result(10)
