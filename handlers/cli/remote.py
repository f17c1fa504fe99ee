"""HTTP client for a deployed endpoint, with retries while it is overloaded or starting."""

import hashlib
import json
import os
import re
import time
from collections.abc import Mapping
from threading import Event
from typing import Any

import httpx
from tenacity import (
    RetryCallState,
    Retrying,
    retry_if_exception_type,
    retry_if_result,
    sleep_using_event,
    stop_after_attempt,
    stop_when_event_set,
    wait_exponential,
    wait_random_exponential,
)

from handlers.cli.console import CommandError, console
from handlers.errors import GenerationError, RequestError

PLATFORM_DOMAIN = ".endpoints.huggingface.cloud"
RETRYABLE_STATUSES = {429, 502, 503}  # The queue is full, or a replica is starting.
FATAL_STATUSES = {401, 402, 403, 404, 405, 407}  # The URL, credentials or account are wrong.
REJECTION_STATUSES = {400, 413, 415, 422}  # The request is invalid, so a retry would also fail.
# A request that exceeds a gateway's timeout may always do so, so its attempts are limited.
TIMEOUT_STATUSES, MAX_TIMEOUT_ATTEMPTS = {408, 504}, 3
ROUTE_PATTERN = re.compile(r"(/v1/chat/completions|/generate|/predict|/api)?/*$")
INITIAL_BACKOFF_S, MAX_BACKOFF_S = 0.25, 10.0
CONNECT_TIMEOUT_S, RESPONSE_TIMEOUT_S = 10, 3600


class _EndpointUnavailable(Exception):
    """A retryable failure. The message is the HTTP status or the transport error's type."""


class RemoteHandler:
    """A thread-safe callable with the same interface as a local handler.

    `RequestError` (permanent) and `GenerationError` (transient) apply to one request.
    `CommandError` means that every request would fail.
    """

    def __init__(self, url: str, timeout_s: float) -> None:
        try:
            self._url = httpx.URL(url)
        except httpx.InvalidURL as error:
            raise CommandError(f"invalid endpoint URL: {error}") from None
        if not self._url.host:
            raise CommandError("invalid endpoint URL: the host is missing")
        self._timeout_s = timeout_s
        self._last_response_time = 0.0
        self._logged_causes: set[str] = set()
        self._retries_cancelled = Event()
        # Equal jitter: each delay is between 50% and 100% of the exponential backoff.
        half_backoff = {"multiplier": INITIAL_BACKOFF_S / 2, "max": MAX_BACKOFF_S / 2}
        self._backoff = wait_exponential(**half_backoff) + wait_random_exponential(**half_backoff)
        self._client = httpx.Client(
            headers=build_auth_headers(self._url),
            timeout=httpx.Timeout(RESPONSE_TIMEOUT_S, connect=CONNECT_TIMEOUT_S),
            limits=httpx.Limits(max_connections=None),
        )

    def __call__(self, body: Mapping[str, Any]) -> Any:
        response = Retrying(
            retry=retry_if_result(lambda response: response.status_code in TIMEOUT_STATUSES),
            wait=self._backoff,
            stop=stop_after_attempt(MAX_TIMEOUT_ATTEMPTS)
            | stop_when_event_set(self._retries_cancelled),
            retry_error_callback=lambda state: state.outcome and state.outcome.result(),
        )(self._post_with_retries, body)
        if response.status_code in FATAL_STATUSES or response.is_redirect:
            raise CommandError(
                f"the endpoint returned {_format_status(response)}; check its URL, "
                "and HF_TOKEN or HANDLERS_API_KEY"
            )
        if response.is_error:
            is_rejected = response.status_code in REJECTION_STATUSES
            error_type = RequestError if is_rejected else GenerationError
            raise error_type(_extract_error_message(response))
        try:
            return response.json()
        except ValueError:
            raise CommandError("the endpoint's response is not JSON; check its URL") from None

    def describe_endpoint(self) -> dict[str, str | None]:
        """Return the URL without credentials, and the served model's id if it is available."""
        url = self._url.copy_with(userinfo=b"", query=None, fragment=None)
        # The query holds request parameters, but may also hold a credential.
        query_digest = hashlib.blake2b(self._url.query, digest_size=6).hexdigest()
        return {
            "model": str(url).rstrip("/"),
            "URL query digest": query_digest if self._url.query else "",
            "served model": self._fetch_model_id(),
        }

    def cancel_retries(self) -> None:
        """Make every call fail at its next retryable error."""
        self._retries_cancelled.set()

    def close(self) -> None:
        self._client.close()

    def _fetch_model_id(self) -> str | None:
        url = self._url.copy_with(path=ROUTE_PATTERN.sub("", self._url.path) + "/v1/models")
        try:
            response = self._client.get(url, timeout=CONNECT_TIMEOUT_S)
            return ", ".join(sorted(model["id"] for model in response.json()["data"]))
        except (httpx.RequestError, ValueError, LookupError, TypeError):
            return None  # The endpoint is starting, or does not have this route.

    def _post_with_retries(self, body: Mapping[str, Any]) -> httpx.Response:
        retrying = Retrying(
            retry=retry_if_exception_type(_EndpointUnavailable),
            wait=lambda state: min(self._backoff(state), self._get_remaining_s(state)),
            stop=lambda state: self._retries_cancelled.is_set() or not self._get_remaining_s(state),
            sleep=sleep_using_event(self._retries_cancelled),
            before_sleep=self._log_retry,
            reraise=True,
        )
        try:
            # httpx's `json=` raises on values such as NaN, which the endpoint should validate.
            return retrying(self._post_json, json.dumps(body))
        except _EndpointUnavailable as error:
            raise CommandError(
                f"the endpoint was unavailable for {self._timeout_s:g} s: {error}"
            ) from None

    def _post_json(self, content: str) -> httpx.Response:
        headers = {"Content-Type": "application/json"}
        try:
            response = self._client.post(self._url, content=content, headers=headers)
        except httpx.RequestError as error:
            # The error's message can contain a header value.
            raise _EndpointUnavailable(type(error).__name__) from None
        if response.status_code in RETRYABLE_STATUSES:
            raise _EndpointUnavailable(_format_status(response))
        self._last_response_time = time.monotonic()
        return response

    def _get_remaining_s(self, state: RetryCallState) -> float:
        # A response to any request restarts the timeout: the endpoint is only overloaded.
        deadline = max(state.start_time, self._last_response_time) + self._timeout_s
        return max(0.0, deadline - time.monotonic())

    def _log_retry(self, state: RetryCallState) -> None:
        assert state.outcome is not None
        cause = str(state.outcome.exception())
        if cause not in self._logged_causes:
            self._logged_causes.add(cause)
            console.print(f"Waiting for the endpoint: {cause}", style="dim")


def build_auth_headers(url: httpx.URL) -> dict[str, str]:
    """Return the credentials for `url`. The Hub token is sent only to PLATFORM_DOMAIN over TLS."""
    headers = {}
    if api_key := os.environ.get("HANDLERS_API_KEY"):
        headers["X-API-Key"] = api_key
    if url.scheme == "https" and url.host.endswith(PLATFORM_DOMAIN):
        from huggingface_hub import get_token

        if token := get_token():
            headers["Authorization"] = f"Bearer {token}"
    return headers


def _format_status(response: httpx.Response) -> str:
    return f"{response.status_code} {response.reason_phrase}"


def _extract_error_message(response: httpx.Response) -> str:
    """Read the message from a TGI, toolkit, OpenAI or FastAPI error body."""
    try:
        body = response.json()
        error = body.get("error") or body["detail"]
        return str(error["message"] if isinstance(error, dict) else error)
    except (ValueError, KeyError, AttributeError):
        return _format_status(response)
