"""Converts an HTTP body and its query string to a handler request body."""

import re
import threading
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from starlette.datastructures import QueryParams

from handlers.errors import RequestError
from handlers.request import parse_json
from handlers.request_scope import RequestScope, Reservation
from handlers.settings import MIB, Settings

JSON_START = re.compile(rb"(\xef\xbb\xbf)?\s{0,1024}([{\[]|\Z)")
LIST_PARAMETERS = ("stop", "choices", "vocab_list", "allowed_token_ids")
# Larger bodies are parsed one at a time. More threads would be no faster under the GIL, and the
# event loop would wait for each of them in turn.
MAX_CONCURRENT_PARSE_BYTES = 4 * MIB


@dataclass
class RequestBody:
    data: bytes
    reservation: Reservation  # for `data`
    scope: RequestScope
    parser_semaphore: threading.Semaphore


def parse_json_body(raw_body: RequestBody, settings: Settings) -> dict[str, Any]:
    """Parse `raw_body` and free its data. The result stays reserved until the scope closes."""
    scope, is_large = raw_body.scope, len(raw_body.data) > MAX_CONCURRENT_PARSE_BYTES
    with scope.hold_semaphore(raw_body.parser_semaphore) if is_large else nullcontext():
        body = parse_json(
            raw_body.data, "body", settings, lambda num_bytes: scope.reserve(num_bytes, "body")
        )
    raw_body.data = b""
    raw_body.reservation.release()
    if not isinstance(body, dict):
        raise RequestError('body: send a JSON object, such as {"inputs": "Hello"}')
    return body


def parse_native_body(
    raw_body: RequestBody, content_type: str, query: QueryParams, settings: Settings
) -> dict[str, Any]:
    """Parse a JSON body or a raw media file. Body fields take precedence over query parameters."""
    parameters: dict[str, Any] = {}
    for name, value in query.multi_items():
        parameters[name] = [*parameters.get(name, ()), value] if name in LIST_PARAMETERS else value
    media_type, _, subtype = content_type.lower().partition("/")
    if media_type == "multipart":
        raise RequestError(
            "body: multipart forms are not supported; send JSON, or the raw file as the body"
        )
    # Clients send both JSON and images without a Content-Type, or with curl's default one.
    if media_type == "text" or "json" in subtype or JSON_START.match(raw_body.data):
        return parameters | parse_json_body(raw_body, settings)
    if media_type not in ("video", "audio"):
        return parameters | {"inputs": raw_body.data}
    parts = [
        {"type": media_type, media_type: raw_body.data},
        parameters.pop("question", f"Describe this {media_type}."),
    ]
    return parameters | {"inputs": [{"role": "user", "content": parts}]}
