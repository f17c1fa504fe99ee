"""The lifecycle of one generation request, from reading its body to sending the response."""

import asyncio
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from contextlib import suppress

from starlette.requests import Request as HttpRequest
from starlette.types import Send

from handlers.base import BaseHandler
from handlers.processing.output_collector import CompletionDelta, RequestOutputCollector
from handlers.processing.response import Json
from handlers.request import Request
from handlers.request_scope import RequestScope
from handlers.server.admission import AdmissionController, AdmissionSlot
from handlers.server.body import RequestBody
from handlers.server.http_errors import HttpError, make_disconnect_error, to_http_error
from handlers.server.json_encoder import encode_json, encode_json_chunks
from handlers.server.metrics import RequestMetrics
from handlers.server.protocols.base import ProtocolAdapter
from handlers.server.stream_notifier import StreamNotifier
from handlers.server.transfer import HttpTransfer

STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
MAX_DELTAS_PER_WRITE = 64  # bounds the time for which a stream's backlog blocks the event loop
MAX_SINGLE_CALL_ENTRIES = 2048  # a response with more tokens and scores is encoded in chunks


class RequestContext:
    """Runs one generation request.

    A worker thread parses and submits the request. For a non-streaming request, it also collects
    the outputs and builds the response. For a streaming request, the event loop writes the events.
    """

    def __init__(
        self,
        handler: BaseHandler,
        http_request: HttpRequest,
        send: Send,
        metrics: RequestMetrics,
        notifier: StreamNotifier,
        admission: AdmissionController,
    ) -> None:
        self._handler, self._http_request, self._admission = handler, http_request, admission
        self._metrics, self._notifier = metrics, notifier
        self._transfer = HttpTransfer(http_request.receive, send, handler.settings, metrics)
        self._scope = RequestScope(handler.memory_budget, admission.get_client_id(http_request))
        self._gil_arbiter = handler.engine.gil_arbiter
        self._collector: RequestOutputCollector | None = None
        self._thread_event = threading.Event()
        self._loop_event = asyncio.Event()
        self._is_scope_detached = False  # whether the worker thread closes the scope

    async def send_response(self, adapter_class: type[ProtocolAdapter], executor: Executor) -> None:
        """Generate and send the response. Raises only before the response headers are sent."""
        disconnect_task = None
        try:
            body = await self._admission.read_body(self._http_request, self._transfer, self._scope)
            with self._admission.acquire_slot() as slot:
                self._gil_arbiter.wait_for_engine()
                disconnect_task = asyncio.create_task(self._abort_on_disconnect())
                adapter, collector, chunks = await self._run_worker(
                    executor, adapter_class, body, slot
                )
                if chunks is None:
                    await self._stream_response(adapter, collector)
                    return
            self._gil_arbiter.wait_for_engine()
            await self._transfer.send_json(chunks)
        except Exception as error:
            if not self._transfer.headers_sent:
                self._transfer.raise_if_aborted()
                raise
            self._metrics.record_error(to_http_error(error, self._metrics.request_id))
        finally:
            if disconnect_task:
                disconnect_task.cancel()
            self._cancel_work()
            # Break the reference cycle, so that the media is freed without a GC pass.
            self._collector = None
            if not self._is_scope_detached:
                self._scope.close()

    def abort(self, make_error: Callable[[], HttpError]) -> None:
        """Stop the request in any phase, and fail it with the result of `make_error`."""
        self._transfer.abort(make_error)
        self._cancel_work()

    async def _abort_on_disconnect(self) -> None:
        while (await self._http_request.receive())["type"] != "http.disconnect":
            pass
        self.abort(make_disconnect_error)

    def _cancel_work(self) -> None:
        self._scope.cancel()
        if self._collector:
            self._collector.cancel()
        self._thread_event.set()
        self._loop_event.set()

    async def _run_worker(
        self,
        executor: Executor,
        adapter_class: type[ProtocolAdapter],
        body: RequestBody,
        slot: AdmissionSlot,
    ) -> tuple[ProtocolAdapter, RequestOutputCollector, list[bytes] | None]:
        future = executor.submit(self._process_request, adapter_class, body, slot)
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            # The thread outlives this task, and its memory must stay reserved until it returns.
            self._is_scope_detached = True
            future.add_done_callback(lambda _: self._scope.close())
            raise
        finally:
            del future  # its exception's traceback references this frame

    def _process_request(
        self, adapter_class: type[ProtocolAdapter], body: RequestBody, slot: AdmissionSlot
    ) -> tuple[ProtocolAdapter, RequestOutputCollector, list[bytes] | None]:
        with self._gil_arbiter.take_turn():
            adapter = adapter_class(self._handler, self._http_request, body)
            collector = self._submit_request(adapter)
        slot.is_submitted = True
        if adapter.request.stream:
            return adapter, collector, None
        while True:
            self._thread_event.wait()
            self._thread_event.clear()
            with self._gil_arbiter.take_turn():
                self._drain_outputs(collector)
                if collector.is_finished:
                    content = adapter.build_response(collector.completions)
                    if _count_entries(adapter.request, collector) > MAX_SINGLE_CALL_ENTRIES:
                        return adapter, collector, encode_json_chunks(content)
                    return adapter, collector, [encode_json(content).encode()]

    def _submit_request(self, adapter: ProtocolAdapter) -> RequestOutputCollector:
        self._scope.raise_if_cancelled()
        is_streaming = adapter.request.stream
        collector = self._collector = self._handler.submit_request(
            adapter.request,
            self._notify_stream if is_streaming else self._thread_event.set,
            logprobs=is_streaming and adapter.streams_logprobs,
            scope=self._scope,
        )
        if self._scope.is_cancelled:  # `_cancel_work` ran before the collector existed
            collector.cancel()
        return collector

    def _notify_stream(self) -> None:
        if self._transfer.headers_sent:
            self._notifier.notify_batched(self._loop_event)
        else:
            self._notifier.notify_immediately(self._loop_event)

    def _drain_outputs(self, collector: RequestOutputCollector) -> list[CompletionDelta]:
        self._transfer.raise_if_aborted()
        self._scope.raise_if_cancelled()
        deltas = collector.drain_outputs()
        self._metrics.record_outputs(collector, deltas)
        return deltas

    async def _stream_response(
        self, adapter: ProtocolAdapter, collector: RequestOutputCollector
    ) -> None:
        try:
            while not collector.is_finished:
                await self._loop_event.wait()
                self._loop_event.clear()
                self._gil_arbiter.wait_for_engine()
                deltas = self._drain_outputs(collector)
                while len(deltas) > MAX_DELTAS_PER_WRITE:
                    events = adapter.build_events(deltas[:MAX_DELTAS_PER_WRITE])
                    await self._send_events(_encode_events(events), is_last=False)
                    del deltas[:MAX_DELTAS_PER_WRITE]
                    await asyncio.sleep(0)
                text = _encode_events(adapter.build_events(deltas))
                if collector.is_finished:
                    text += _encode_events(adapter.build_final_events(collector.completions))
                    text += adapter.stream_terminator
                await self._send_events(text, is_last=collector.is_finished)
        except Exception as error:
            if not self._transfer.headers_sent:
                raise
            await self._send_error_event(adapter, to_http_error(error, self._metrics.request_id))

    async def _send_error_event(self, adapter: ProtocolAdapter, error: HttpError) -> None:
        self._metrics.record_error(error)
        if error.error_type not in ("timeout", "hung_up"):
            with suppress(HttpError):
                await self._send_events(_encode_events([adapter.build_error(error)]), is_last=True)

    async def _send_events(self, text: str, *, is_last: bool) -> None:
        if not text and not is_last:
            return
        # Send the headers with the first token, so that an earlier error gets its own status.
        if not self._transfer.headers_sent:
            await self._transfer.send_headers(STREAM_HEADERS)
        await self._transfer.send_chunk(text.encode(), is_last=is_last)


def _count_entries(request: Request, collector: RequestOutputCollector) -> int:
    """Count the tokens and scores that the response lists."""
    parameters = request.parameters
    num_scores = len(request.conversations) * parameters.n * len(parameters.choices or ())
    entries_per_token = 1 + parameters.top_n_tokens if parameters.details else 0
    return num_scores + collector.num_generated_tokens * entries_per_token


def _encode_events(events: Iterable[Json | str]) -> str:
    encoded = (event if isinstance(event, str) else encode_json(event) for event in events)
    return "".join([f"data: {event}\n\n" for event in encoded])
