"""The types with which a family declares HTTP routes, without importing the server."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from handlers.processing.output_collector import CompletionDelta, CompletionOutput
from handlers.processing.response import Json
from handlers.request import Request


class RouteCodec:
    """Parses one request and formats its response, or its events if `Request.stream` is set."""

    def parse_request(self, body: Json) -> Request:
        raise NotImplementedError

    def build_response(self, completions: list[list[CompletionOutput]]) -> Any:
        raise NotImplementedError

    def build_events(self, deltas: list[CompletionDelta]) -> Iterable[Json | str]:
        """Build the server-sent events for `deltas`. A string is an event already encoded as JSON.

        Runs on the event loop, so it must not block.
        """
        raise NotImplementedError

    def build_final_events(self, completions: list[list[CompletionOutput]]) -> Iterable[Json]:
        return ()


@dataclass(frozen=True)
class ExtraRoute:
    """A POST route with a JSON body. The server adds authentication, admission and metrics."""

    path: str
    create_codec: Callable[[], RouteCodec]  # called once per request
    error_fields: Mapping[str, Any] = field(default_factory=dict)  # added to every error body
