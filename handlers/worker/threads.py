"""Keeps idle OpenMP thread teams from competing with the engine thread."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")


def run_in_temporary_thread(function: Callable[[], Result]) -> Result:
    """Run torch work on a thread that exits when `function` returns.

    A thread that has run a parallel operator keeps its OpenMP workers until it exits. With more
    workers than cores, the engine's workers sleep between operators, which doubles a CPU step.
    """
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()
