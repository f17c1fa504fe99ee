"""Sends a batch's requests concurrently, and yields their results in completion order."""

import re
import signal
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from queue import Empty, SimpleQueue
from threading import Thread, current_thread, main_thread

from handlers.cli.batch_files import Json
from handlers.cli.batch_input import FORMAT_HINT, RequestLine
from handlers.cli.batch_store import BatchResult
from handlers.cli.batch_target import Target
from handlers.cli.console import CommandError, console
from handlers.errors import GenerationError, HandlersError, RequestError
from handlers.settings import Settings

ID_KEYS = ("id", "custom_id")  # Client-defined identifiers, copied to the output record.
POLL_INTERVAL_S = 0.5
# Transient failures that have the status of an invalid request: a media download, a paused
# endpoint, and a generation error in a host that returns 400 for every exception.
TRANSIENT_ERROR_PATTERN = re.compile(
    "could not fetch the URL|endpoint is paused|out of memory|generation failed|engine has stopped"
)

Event = BatchResult | Exception | signal.Signals


class BatchInterrupted(CommandError):
    def __init__(self, signal_number: signal.Signals) -> None:
        super().__init__(f"interrupted by {signal_number.name}")
        self.exit_code = 128 + signal_number


def iter_results(
    target: Target, settings: Settings, lines: Iterator[RequestLine], concurrency: int
) -> Generator[BatchResult | None, None, None]:
    """Yield each result when it completes, and None after POLL_INTERVAL_S without one.

    A fatal error is raised after the results of the requests in flight. SIGINT and SIGTERM raise
    `BatchInterrupted` after the results that have already arrived.
    """
    events: SimpleQueue[Event] = SimpleQueue()
    num_in_flight = 0
    fatal_error: Exception | None = None

    def run_request(line: RequestLine) -> None:
        try:
            events.put(_process_line(target, settings, line))
        except Exception as error:
            events.put(error)

    with _queue_signals(events):
        while True:
            while not fatal_error and num_in_flight < concurrency and (line := next(lines, None)):
                # ThreadPoolExecutor joins its threads at exit, so open requests would block Ctrl-C.
                Thread(target=run_request, args=(line,), daemon=True).start()
                num_in_flight += 1
            if not num_in_flight:
                break
            try:
                event = events.get(timeout=POLL_INTERVAL_S)
            except Empty:
                yield None
                continue
            if isinstance(event, signal.Signals):
                target.cancel_retries()
                queued_events = [events.get() for _ in range(events.qsize())]
                yield from (item for item in queued_events if isinstance(item, BatchResult))
                raise BatchInterrupted(event)
            num_in_flight -= 1
            if isinstance(event, BatchResult):
                yield event
            elif not fatal_error:
                fatal_error = event
                target.cancel_retries()
                if num_in_flight:
                    console.print(f"Stopping after {num_in_flight} requests in flight", style="dim")
    if fatal_error:
        raise fatal_error


def _process_line(target: Target, settings: Settings, line: RequestLine) -> BatchResult:
    from handlers.request import parse_json

    record: Json = {"digest": line.key.digest}
    is_rejected = False
    try:
        if not line.data.startswith(b"{"):
            raise RequestError(f"request: not a JSON object in UTF-8; {FORMAT_HINT}")
        body = parse_json(line.data, "request", settings)
        record |= {key: body.pop(key) for key in ID_KEYS if key in body}
        body.pop("stream", None)
        return BatchResult(line.key, record | {"reply": target.send_request(body)})
    except RequestError as error:
        message = str(error)
        is_rejected = not TRANSIENT_ERROR_PATTERN.search(message)
    except GenerationError as error:
        message = str(error)
    except HandlersError:
        raise
    except Exception as error:  # Raising would block the output at this line on every rerun.
        message = f"internal error ({type(error).__name__})"
    return BatchResult(line.key, record | {"error": message, "line": line.number}, is_rejected)


@contextmanager
def _queue_signals(events: SimpleQueue[Event]) -> Iterator[None]:
    """Deliver SIGINT and SIGTERM through `events`, so that they never interrupt a write."""
    previous_handlers = {
        number: signal.signal(number, lambda number, _: events.put(signal.Signals(number)))
        for number in (signal.SIGINT, signal.SIGTERM)
        if current_thread() is main_thread() and signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
