"""Maps exceptions to an HTTP status and a message that is safe to send to the client."""

import logging
import traceback

from handlers.errors import GenerationError, OverloadedError, RequestError

# TGI's `error_type` values, which its clients map to exception classes.
ERROR_TYPES = {
    401: "authentication",
    404: "not_found",
    405: "method_not_allowed",
    408: "timeout",
    413: "validation",
    422: "validation",
    424: "generation",
    429: "overloaded",
    499: "hung_up",
    500: "internal",
    503: "unhealthy",
}
RETRY_HEADERS = {"Retry-After": "1"}

logger = logging.getLogger(__name__)


class HttpError(Exception):
    """`field` names the rejected part of the request. It is logged, so it has no client text."""

    def __init__(
        self,
        status: int,
        message: str,
        headers: dict[str, str] | None = None,
        *,
        field: str | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.message, self.headers, self.field = status, message, headers, field
        self.error_type = ERROR_TYPES[status]


def make_disconnect_error() -> HttpError:
    return HttpError(499, "the client disconnected")


def make_shutdown_error() -> HttpError:
    message = "the server is shutting down and shutdown_timeout_s has expired; retry the request"
    return HttpError(503, message, RETRY_HEADERS)


def make_overloaded_error(reason: str, field: str | None = None) -> HttpError:
    message = f"the server is overloaded: {reason}; retry later"
    return HttpError(429, message, RETRY_HEADERS, field=field)


def to_http_error(error: Exception, request_id: str) -> HttpError:
    if isinstance(error, HttpError):
        return error
    if isinstance(error, RequestError):
        return HttpError(422, str(error), field=error.field)
    if isinstance(error, OverloadedError):
        return HttpError(429, str(error), RETRY_HEADERS)
    if isinstance(error, GenerationError):
        return HttpError(424, str(error))
    # An internal error. Its message may contain request data, so log only its type and location.
    frames = list(traceback.walk_tb(error.__traceback__))[-4:]
    locations = [f"{frame.f_globals.get('__name__')}:{line}" for frame, line in frames]
    logger.error(
        "Unexpected %s at %s request_id=%s", type(error).__name__, " > ".join(locations), request_id
    )
    return HttpError(500, "internal server error; see the server log for its location")
