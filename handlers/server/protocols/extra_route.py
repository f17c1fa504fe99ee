"""Serves the routes that a family declares in `BaseHandler.get_extra_routes`."""

from collections.abc import Iterable
from typing import Any

from handlers.processing.extra_routes import ExtraRoute
from handlers.processing.output_collector import CompletionDelta, CompletionOutput
from handlers.processing.response import Json
from handlers.request import Request
from handlers.server.http_errors import HttpError
from handlers.server.protocols.base import ProtocolAdapter


def create_adapter_class(route: ExtraRoute) -> type[ProtocolAdapter]:
    class ExtraRouteAdapter(ProtocolAdapter):
        def parse_request(self, body: Json) -> Request:
            self._codec = route.create_codec()
            return self._codec.parse_request(body)

        def build_response(self, completions: list[list[CompletionOutput]]) -> Any:
            return self._codec.build_response(completions)

        def build_events(self, deltas: list[CompletionDelta]) -> Iterable[Json | str]:
            return self._codec.build_events(deltas)

        def build_final_events(self, completions: list[list[CompletionOutput]]) -> Iterable[Json]:
            return self._codec.build_final_events(completions)

        @staticmethod
        def build_error(error: HttpError) -> Json:
            return {**ProtocolAdapter.build_error(error), **route.error_fields}

    return ExtraRouteAdapter
