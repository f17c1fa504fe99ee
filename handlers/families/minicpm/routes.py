"""The routes of the reference demo server: `/api` and `/api/stream`."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from handlers.checkpoint import Tokenizer
from handlers.families.minicpm.demo import ReasoningFormatter
from handlers.processing.extra_routes import ExtraRoute, RouteCodec
from handlers.processing.output_collector import CompletionDelta, CompletionOutput
from handlers.processing.response import Json, check_streamable
from handlers.request import Request

BodyParser = Callable[[Json], Request]


def build_demo_routes(parse_body: BodyParser, tokenizer: Tokenizer) -> list[ExtraRoute]:
    return [
        ExtraRoute("/api", partial(DemoCodec, parse_body, tokenizer)),
        ExtraRoute("/api/stream", partial(DemoStreamCodec, parse_body), {"finished": True}),
    ]


class DemoCodec(RouteCodec):
    def __init__(self, parse_body: BodyParser, tokenizer: Tokenizer) -> None:
        self._parse_body, self._tokenizer = parse_body, tokenizer

    def parse_request(self, body: Json) -> Request:
        return replace(self._parse_body(body), stream=False)  # the route decides, not the body

    def build_response(self, completions: list[list[CompletionOutput]]) -> Json:
        completion = completions[0][0]
        result = ReasoningFormatter().format_delta(completion.reasoning, completion.text)
        usage = {"output_tokens": len(self._tokenizer.encode(result))}
        return {"data": {"result": result, "usage": usage}}


class DemoStreamCodec(RouteCodec):
    """Its chunks concatenate to the `result` of `DemoCodec`."""

    def __init__(self, parse_body: BodyParser) -> None:
        self._parse_body, self._formatter = parse_body, ReasoningFormatter()
        self._full_response = ""

    def parse_request(self, body: Json) -> Request:
        request = replace(self._parse_body(body), stream=True)
        check_streamable(request)
        return request

    def build_events(self, deltas: list[CompletionDelta]) -> Iterator[Json]:
        texts = (self._formatter.format_delta(delta.reasoning, delta.text) for delta in deltas)
        if chunk := "".join(texts):
            self._full_response += chunk
            yield {"chunk": chunk, "full_response": self._full_response, "finished": False}

    def build_final_events(self, completions: list[list[CompletionOutput]]) -> Iterator[Json]:
        yield {"chunk": "", "full_response": self._full_response, "finished": True}
