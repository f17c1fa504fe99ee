"""The interface between the server and a wire protocol."""

from typing import ClassVar

from starlette.requests import Request as HttpRequest

from handlers.base import BaseHandler
from handlers.processing.extra_routes import RouteCodec
from handlers.processing.response import Json
from handlers.server.body import RequestBody, parse_json_body
from handlers.server.http_errors import HttpError


class ProtocolAdapter(RouteCodec):
    """A `RouteCodec` that also decodes the HTTP body and formats errors.

    Stream events and errors are built on the event loop. Parsing and `build_response` run in a
    worker thread.
    """

    streams_logprobs: ClassVar[bool] = False
    stream_terminator: ClassVar[str] = ""

    def __init__(
        self, handler: BaseHandler, http_request: HttpRequest, raw_body: RequestBody
    ) -> None:
        self.handler = handler
        self.request = self.parse_request(self.decode_body(http_request, raw_body))

    def decode_body(self, http_request: HttpRequest, raw_body: RequestBody) -> Json:
        return parse_json_body(raw_body, self.handler.settings)

    @staticmethod
    def get_status(error: HttpError) -> int:
        return error.status

    @staticmethod
    def build_error(error: HttpError) -> Json:
        """Build the body of an error response, or the final event of a failed stream."""
        return {"error": error.message, "error_type": error.error_type}
