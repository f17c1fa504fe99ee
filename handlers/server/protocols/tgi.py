"""The Text Generation Inference (TGI) protocol: `inputs` and `parameters`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from starlette.requests import Request as HttpRequest

from handlers.processing.output_collector import CompletionDelta, CompletionOutput
from handlers.processing.response import Json, build_stream_event, check_streamable
from handlers.request import Request
from handlers.server.body import RequestBody, parse_native_body
from handlers.server.protocols.base import ProtocolAdapter


class PredictAdapter(ProtocolAdapter):
    """Returns the response of `handler(body)`, or the events of `handler.stream(body)`."""

    streams_logprobs = True
    _num_events = 0

    def decode_body(self, http_request: HttpRequest, raw_body: RequestBody) -> Json:
        content_type = http_request.headers.get("content-type", "")
        return parse_native_body(
            raw_body, content_type, http_request.query_params, self.handler.settings
        )

    def parse_request(self, body: Json) -> Request:
        request = self.handler.parse_request(body)
        if request.stream:
            check_streamable(request)
        return request

    def build_response(self, completions: list[list[CompletionOutput]]) -> Any:
        return self.handler.build_response(self.request, completions)

    def build_events(self, deltas: list[CompletionDelta]) -> Iterator[Json]:
        for delta in deltas:
            self._num_events += 1
            yield build_stream_event(self.request, self._num_events, delta, self.handler.tokenizer)


class GenerateAdapter(PredictAdapter):
    """Returns an object instead of a one-element list for a single conversation."""

    def build_response(self, completions: list[list[CompletionOutput]]) -> Any:
        response = super().build_response(completions)
        keeps_list = self.request.input_format in ("batch", "labels")
        return response[0] if isinstance(response, list) and not keeps_list else response


class GenerateStreamAdapter(PredictAdapter):
    def parse_request(self, body: Json) -> Request:
        request = replace(self.handler.parse_request(body), stream=True)
        check_streamable(request)
        return request
