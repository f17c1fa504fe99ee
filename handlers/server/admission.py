"""Admission control: authentication, client identity, the concurrency limit and upload limits."""

import hashlib
import io
import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from starlette.requests import Request

from handlers.request_scope import RequestScope
from handlers.server.body import RequestBody
from handlers.server.http_errors import HttpError, make_overloaded_error
from handlers.server.transfer import HttpTransfer
from handlers.settings import MIB, Settings

# Incomplete uploads may together take this share of the memory budget, so that stalled ones
# cannot starve other requests. A small body, or a single upload, is exempt.
UPLOAD_BUDGET_FRACTION = 0.5
SMALL_BODY_BYTES = MIB
# A shorter unverified credential may be a placeholder that unrelated clients share, like "EMPTY".
MIN_CREDENTIAL_CHARS = 32
FORWARDING_HEADERS = (b"x-forwarded-for", b"x-real-ip", b"forwarded")


@dataclass(eq=False)
class AdmissionSlot:
    is_submitted: bool = False  # whether the request has been submitted to the engine


class AdmissionController:
    """Not thread-safe: use it only on the event loop."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._slots: set[AdmissionSlot] = set()
        self._upload_bytes = 0
        self._parser_semaphore = threading.Semaphore()

    @property
    def num_preprocessing(self) -> int:
        return sum(not slot.is_submitted for slot in self._slots)

    def check_api_key(self, request: Request) -> None:
        if self._settings.api_key is None:
            return
        key = self._settings.api_key.get_secret_value().encode()
        if not any(
            secrets.compare_digest(candidate.encode("latin-1"), key)
            for candidate in _get_credentials(request)
        ):
            raise HttpError(
                401,
                "the API key is missing or invalid; send it as a bearer token or in X-API-Key",
                {"WWW-Authenticate": "Bearer"},
            )

    def get_client_id(self, request: Request) -> str:
        """Hash the client's credentials, together with its address unless they identify it.

        The address is the peer's, plus every forwarding header in full. A proxy appends the real
        address to those, so a forged header yields a new id, never that of another client.
        """
        credentials = _get_credentials(request)
        identity: list[object] = [credentials]
        if self._settings.api_key is None and max(map(len, credentials)) < MIN_CREDENTIAL_CHARS:
            identity += [
                request.headers.get("authorization"),
                request.client and request.client.host,
            ]
            identity += [pair for pair in request.scope["headers"] if pair[0] in FORWARDING_HEADERS]
        return hashlib.sha256(repr(identity).encode()).hexdigest()

    @contextmanager
    def acquire_slot(self) -> Iterator[AdmissionSlot]:
        self._check_slot_available()
        self._slots.add(slot := AdmissionSlot())
        try:
            yield slot
        finally:
            self._slots.remove(slot)

    async def read_body(
        self, request: Request, transfer: HttpTransfer, scope: RequestScope
    ) -> RequestBody:
        """Receive the body, without holding a slot.

        Memory is reserved as bytes arrive, so a stalled upload holds only what it has sent.
        """
        self._validate_body_size(int(request.headers.get("content-length", 0)))
        self._check_slot_available()
        reservation, has_more = scope.reserve(0, "body"), True
        max_upload_bytes = scope.budget.capacity_bytes * UPLOAD_BUDGET_FRACTION
        with io.BytesIO() as buffer:  # unlike a bytearray, it converts to bytes without a copy
            try:
                while has_more:
                    chunk, has_more = await transfer.receive_chunk()
                    self._validate_body_size(num_bytes := buffer.tell() + len(chunk))
                    other_bytes = self._upload_bytes - buffer.tell()
                    is_exempt = num_bytes <= SMALL_BODY_BYTES or other_bytes <= SMALL_BODY_BYTES
                    if not is_exempt and other_bytes + num_bytes > max_upload_bytes:
                        reason = f"uploads in progress exceed {max_upload_bytes:,.0f} bytes"
                        raise make_overloaded_error(reason, "body")
                    reservation.resize(num_bytes, wait=False)
                    self._upload_bytes += buffer.write(chunk)
            finally:
                self._upload_bytes -= buffer.tell()
            return RequestBody(buffer.getvalue(), reservation, scope, self._parser_semaphore)

    def _check_slot_available(self) -> None:
        if len(self._slots) >= (limit := self._settings.max_concurrent_requests):
            raise make_overloaded_error(f"max_concurrent_requests={limit} reached")

    def _validate_body_size(self, num_bytes: int) -> None:
        limit = self._settings.max_body_bytes
        if num_bytes > limit:
            raise HttpError(
                413,
                f"body: exceeds max_body_bytes={limit}; send a smaller body, or send media by URL",
                field="body",
            )


def _get_credentials(request: Request) -> tuple[str, str]:
    """Return the bearer token, which the platform may use for its own token, and X-API-Key."""
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return token if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")
