"""Public error classes, grouped by how the client can recover."""

import re

# In "a.b: unknown field", `b` is the client's own text, so the match ends before it.
FIELD_PATTERN = re.compile(r"([\w.\[\]]+)\.[^.]+: unknown field|([\w.\[\]]+): ", re.ASCII)


class HandlersError(Exception):
    """An error with a user-facing message, which contains no traceback and no request content."""


class RequestError(HandlersError, ValueError):
    """The request is invalid. The message names the field, the cause and a fix.

    `field` is the field path that the message begins with, or None. It is safe to log. Pass it
    explicitly if the message's path contains a key that the client chose.
    """

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        if field is None and (match := FIELD_PATTERN.match(message)):
            field = match[1] or match[2]
        self.field = field


class OverloadedError(HandlersError, RuntimeError):
    """Other requests hold the memory that this one needs. A later retry may succeed."""


class RequestCancelledError(HandlersError):
    """The request's scope was cancelled, usually because its client disconnected."""

    def __init__(self, message: str = "the request was cancelled") -> None:
        super().__init__(message)


class GenerationError(HandlersError, RuntimeError):
    """A valid request failed on the server. A retry may succeed."""


class CheckpointError(HandlersError):
    """The model cannot be loaded from the checkpoint with the current settings."""


class NonFiniteLogits(GenerationError):
    def __init__(self) -> None:
        super().__init__("the model's logits for this request are not finite")
