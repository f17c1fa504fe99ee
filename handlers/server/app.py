"""The ASGI app and its routes."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from handlers.base import BaseHandler
from handlers.server.admission import AdmissionController
from handlers.server.http_errors import HttpError, make_shutdown_error, to_http_error
from handlers.server.json_encoder import encode_json
from handlers.server.metrics import RequestMetrics, ServerMetrics
from handlers.server.playground import render_playground
from handlers.server.process import install_shutdown_deadline
from handlers.server.protocols.base import ProtocolAdapter
from handlers.server.protocols.extra_route import create_adapter_class
from handlers.server.protocols.openai import ChatCompletionAdapter, build_model_list
from handlers.server.protocols.tgi import GenerateAdapter, GenerateStreamAdapter, PredictAdapter
from handlers.server.request_context import RequestContext
from handlers.server.stream_notifier import StreamNotifier
from handlers.server.transfer import REQUEST_ID_HEADER

ADAPTERS: dict[str, type[ProtocolAdapter]] = {
    "/": PredictAdapter,
    "/predict": PredictAdapter,
    "/generate": GenerateAdapter,
    "/generate_stream": GenerateStreamAdapter,
    "/v1/chat/completions": ChatCompletionAdapter,
}
PUBLIC_PAGES = ("/", "/health", "/playground")  # served without an API key
UNKNOWN_ROUTE_LABEL = "other"
ORIGINAL_SCOPE_KEY = "handlers.original_scope"

# Returns the ASGI app that sends the response, or None if it has sent the response itself.
RouteHandler = Callable[[Request, Send, RequestMetrics], Awaitable[ASGIApp | None]]


@dataclass(frozen=True)
class _Endpoint:
    """An ASGI endpoint that adds authentication, error responses and metrics to `handle`.

    Starlette calls a callable object as a raw ASGI app. It would wrap the `send` of a function
    endpoint, which adds a call for every streamed token.
    """

    admission: AdmissionController
    server_metrics: ServerMetrics
    route_label: str
    handle: RouteHandler
    error_adapter: type[ProtocolAdapter]
    is_public: bool

    async def __call__(self, routing_scope: Scope, receive: Receive, send: Send) -> None:
        scope = routing_scope[ORIGINAL_SCOPE_KEY]
        request, metrics = Request(scope, receive), RequestMetrics(self.route_label)
        try:
            if not self.is_public:
                self.admission.check_api_key(request)
            responder = await self.handle(request, send, metrics)
        except Exception as error:
            responder = self._reject_request(to_http_error(error, metrics.request_id), metrics)
        if isinstance(responder, Response):
            responder.raw_headers.append((REQUEST_ID_HEADER, metrics.request_id.encode()))
        # Outside the `try` block, so that the host's exceptions stay the host's to handle.
        if responder is not None:
            await responder(scope, receive, send)

    def _reject_request(self, error: HttpError, metrics: RequestMetrics) -> Response:
        metrics.status = self.error_adapter.get_status(error)
        metrics.record_error(error)
        self.server_metrics.record_request(metrics)
        body = self.error_adapter.build_error(error)
        return _make_json_response(body, metrics.status, error.headers)


class App:
    """The ASGI app. As middleware around a host's `app`, it forwards unknown paths to that app.

    With `handles_signals`, it limits the shutdown after SIGTERM or SIGINT to `shutdown_timeout_s`.
    """

    def __init__(
        self, app: ASGIApp | None, handler: BaseHandler, *, handles_signals: bool = False
    ) -> None:
        self._needs_signal_handlers = handles_signals
        self._contexts: set[RequestContext] = set()
        self._host_app, self._handler = app, handler
        self._admission = admission = AdmissionController(handler.settings)
        self._metrics = ServerMetrics(
            handler.engine, handler.memory_budget, lambda: admission.num_preprocessing
        )
        # Up to one thread per request, started on demand: a slow download blocks no other request.
        self._executor = ThreadPoolExecutor(handler.settings.max_concurrent_requests, "request")
        self._notifier: StreamNotifier | None = None
        self._adapters = ADAPTERS | {
            route.path: create_adapter_class(route) for route in handler.get_extra_routes()
        }
        self._router = self._create_router()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":  # lifespan and WebSocket
            await (self._host_app or Router())(scope, receive, send)
            return
        if self._needs_signal_handlers:  # only now has the server certainly installed its own
            self._needs_signal_handlers = False
            install_shutdown_deadline(self._handler.settings.shutdown_timeout_s, self._abort_all)
        # Trailing slashes are stripped, not redirected, because many clients do not repeat a POST.
        # The router modifies its scope, so it gets a copy and the host's app gets the original.
        path = scope["path"].rstrip("/") or "/"
        routing_scope = {**scope, "path": path, "root_path": "", ORIGINAL_SCOPE_KEY: scope}
        await self._router(routing_scope, receive, send)

    def _create_router(self) -> Router:
        pages: dict[str, Callable[[], Response]] = {
            "/": self._render_health,
            "/health": self._render_health,
            "/metrics": self._render_metrics,
            "/playground": render_playground,
            "/v1/models": self._render_model_list,
        }
        routes = []
        handle: RouteHandler
        for path in pages | self._adapters:
            methods = []
            if path in pages:
                methods.append("GET")
                handle = partial(_serve_page, pages[path])
                endpoint = self._create_endpoint(path, handle, is_public=path in PUBLIC_PAGES)
                routes.append(Route(path, endpoint, methods=["GET"]))
            if path in self._adapters:
                methods.append("POST")
                handle = partial(self._serve_generation, self._adapters[path])
                routes.append(Route(path, self._create_endpoint(path, handle), methods=["POST"]))
            # Matches any other method. Starlette's own 405 would skip authentication and metrics.
            handle = partial(_reject_method, ", ".join(methods))
            routes.append(Route(path, self._create_endpoint(path, handle)))
        create_fallback = partial(
            self._create_endpoint, handle=self._serve_unknown_path, label=UNKNOWN_ROUTE_LABEL
        )
        routes.append(Route("/v1/{path:path}", create_fallback("/v1/")))
        return Router(routes, redirect_slashes=False, default=create_fallback(""))

    def _create_endpoint(
        self, path: str, handle: RouteHandler, *, label: str | None = None, is_public: bool = False
    ) -> _Endpoint:
        default_adapter = ChatCompletionAdapter if path.startswith("/v1/") else ProtocolAdapter
        adapter = self._adapters.get(path, default_adapter)
        return _Endpoint(self._admission, self._metrics, label or path, handle, adapter, is_public)

    async def _serve_generation(
        self,
        adapter_class: type[ProtocolAdapter],
        request: Request,
        send: Send,
        metrics: RequestMetrics,
    ) -> None:
        self._check_engine_alive()
        loop = asyncio.get_running_loop()
        if self._notifier is None or self._notifier.loop is not loop:
            self._notifier = StreamNotifier(loop)
        context = RequestContext(
            self._handler, request, send, metrics, self._notifier, self._admission
        )
        self._contexts.add(context)
        try:
            await context.send_response(adapter_class, self._executor)
        finally:
            self._contexts.remove(context)
        self._metrics.record_request(metrics)

    def _abort_all(self) -> None:
        for context in self._contexts:
            context.abort(make_shutdown_error)

    async def _serve_unknown_path(self, *_: object) -> ASGIApp:
        if self._host_app is None:
            raise HttpError(404, f"route not found; POST to one of {', '.join(self._adapters)}")
        return self._host_app

    def _render_health(self) -> Response:
        self._check_engine_alive()
        return PlainTextResponse("Ok")

    def _render_metrics(self) -> Response:
        return Response(self._metrics.render_text(), media_type=CONTENT_TYPE_LATEST)

    def _render_model_list(self) -> Response:
        return _make_json_response(build_model_list(self._handler))

    def _check_engine_alive(self) -> None:
        if not self._handler.engine.is_alive:
            raise HttpError(503, "the engine has stopped; this replica must be restarted")


def _make_json_response(
    content: object, status: int = 200, headers: dict[str, str] | None = None
) -> Response:
    return Response(encode_json(content), status, headers, "application/json")


async def _serve_page(render: Callable[[], Response], *_: object) -> Response:
    return render()


async def _reject_method(allowed: str, *_: object) -> NoReturn:
    raise HttpError(405, f"method not allowed; this route accepts {allowed}", {"Allow": allowed})
