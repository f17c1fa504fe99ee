"""Process-wide setup for serving, standalone or in a host: logging, shutdown and fatal errors."""

import gc
import logging
import os
import signal
import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from handlers.base import BaseHandler

EXIT_DELAY_S = 0.5  # time for in-flight requests to receive their error responses
SHUTDOWN_GRACE_S = 2  # the same after `shutdown_timeout_s`, and again for the server to exit
GC_THRESHOLD = 20_000

logger = logging.getLogger(__name__)


def configure_logging() -> None:
    """Enable the `handlers` logger. Log to stderr if the root logger has no handler."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    package_logger = logging.getLogger("handlers")
    package_logger.setLevel(package_logger.level or logging.INFO)


def configure_server_process(handler: "BaseHandler") -> None:
    """Dedicate the process to serving `handler`."""
    configure_logging()
    handler.engine.on_fatal = _schedule_exit
    # Otherwise each full GC pass pauses all threads to traverse torch's objects.
    gc.freeze()
    # A step of a full batch holds thousands of short-lived objects, above the default threshold.
    gc.set_threshold(GC_THRESHOLD)


def install_shutdown_deadline(timeout_s: float, abort_requests: Callable[[], None]) -> None:
    """Call `abort_requests` `timeout_s` after SIGTERM or SIGINT, and exit if that is not enough.

    Call it on the event loop. It wraps the server's signal handlers, which still start the
    shutdown. A host's uvicorn would otherwise wait for every connection indefinitely.
    """
    import asyncio  # slow to import, and needed only by a running server

    if threading.current_thread() is not threading.main_thread():
        return
    loop = asyncio.get_running_loop()

    def start_timers() -> None:
        loop.call_later(timeout_s, abort_requests)
        loop.call_later(timeout_s + 2 * SHUTDOWN_GRACE_S, _force_exit)

    def handle_signal(server_handler: Callable[..., object], *arguments: object) -> None:
        if not loop.is_closed():
            loop.call_soon_threadsafe(start_timers)
        server_handler(*arguments)

    for signal_number in (signal.SIGTERM, signal.SIGINT):
        if callable(server_handler := signal.getsignal(signal_number)):
            signal.signal(signal_number, partial(handle_signal, server_handler))


def _force_exit() -> None:
    logger.error("The server is still running after shutdown_timeout_s; exiting")
    os._exit(1)


def _schedule_exit() -> None:
    """Exit so that the platform replaces the replica: a failed CUDA context is unrecoverable."""
    logger.critical("The engine has failed; exiting so that this replica is replaced")
    threading.Timer(EXIT_DELAY_S, os._exit, [1]).start()
