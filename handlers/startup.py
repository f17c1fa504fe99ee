"""Callbacks that run when a handler has finished loading.

They let a higher layer act on every handler without `BaseHandler` importing that layer.
"""

from collections.abc import Callable
from typing import Any

_callbacks: list[Callable[[Any], None]] = []


def register_startup_callback(callback: Callable[[Any], None]) -> None:
    """Call `callback(handler)` for each handler that is constructed from now on."""
    _callbacks.append(callback)


def run_startup_callbacks(handler: Any) -> None:
    """Run the callbacks in registration order. An exception fails the handler's construction."""
    for callback in _callbacks:
        callback(handler)
