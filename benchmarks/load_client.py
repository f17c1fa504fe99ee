"""A closed-loop asyncio client for `/v1/chat/completions`.

It shares cores with the server, so it parses responses only after a pass has ended.
"""

import asyncio
import json
import time
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import mean, median

import aiohttp

from benchmarks.load_workloads import Workload
from benchmarks.report import Row
from benchmarks.servers import CHAT_ROUTE, TIMEOUT_S, ResponseError

READ_BUFFER_BYTES = 2**24  # holds a whole response, so that flow control never pauses a stream


@dataclass(frozen=True)
class Response:
    data: bytes
    first_chunk_s: float
    latency_s: float


@dataclass(frozen=True)
class PassResult:
    elapsed_s: float
    responses: list[Response]


def run_pass(
    url: str, bodies: list[bytes], concurrency: int, timeout_s: float = TIMEOUT_S
) -> PassResult:
    """Send `bodies` to the server at root `url`, keeping `concurrency` requests in flight.

    On the first error, or after `timeout_s` for the whole pass, all connections are closed and
    the error is raised.
    """
    return asyncio.run(_run_clients(url.rstrip("/") + CHAT_ROUTE, bodies, concurrency, timeout_s))


def summarize_pass(workload: Workload, result: PassResult) -> Row:
    """Return throughput, per-request medians, and the fraction of valid outputs."""
    responses = result.responses
    outputs = [_parse_response(response.data) for response in responses]
    texts, prompt_lengths, output_lengths = zip(*outputs, strict=True)
    return {
        "req_s": len(responses) / result.elapsed_s,
        "tok_s": sum(output_lengths) / result.elapsed_s,
        "prompt_tokens": median(prompt_lengths),
        "output_tokens": median(output_lengths),
        "first_chunk_ms": 1000 * median(response.first_chunk_s for response in responses),
        "latency_ms": 1000 * median(response.latency_s for response in responses),
        "valid": mean(map(workload.is_valid_output, texts, output_lengths)),
    }


async def _run_clients(
    url: str, bodies: list[bytes], concurrency: int, timeout_s: float
) -> PassResult:
    responses: list[Response] = []

    async def run_client(session: aiohttp.ClientSession, pending_bodies: Iterator[bytes]) -> None:
        for body in pending_bodies:
            responses.append(await _send_request(session, url, body))

    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers={"Content-Type": "application/json"},
        timeout=aiohttp.ClientTimeout(),  # disables the default per-request timeout
        read_bufsize=READ_BUFFER_BYTES,
    ) as session:
        pending_bodies, started_at = iter(bodies), time.perf_counter()
        try:
            async with asyncio.timeout(timeout_s), asyncio.TaskGroup() as tasks:
                for _ in range(concurrency):
                    tasks.create_task(run_client(session, pending_bodies))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        except TimeoutError:
            raise TimeoutError(
                f"{len(responses)} of {len(bodies)} requests finished within timeout_s={timeout_s}"
            ) from None
        return PassResult(time.perf_counter() - started_at, responses)


async def _send_request(session: aiohttp.ClientSession, url: str, body: bytes) -> Response:
    sent_at = time.perf_counter()
    async with session.post(url, data=body) as response:
        if response.status != 200:
            raise ResponseError(response.status, await response.text())
        stream = response.content
        first_chunk = await stream.readany()
        first_chunk_s = time.perf_counter() - sent_at
        if not stream.exception():
            await stream.wait_eof()  # `read` alone would wake this task for every chunk
        data = first_chunk + await stream.read()
    return Response(data, first_chunk_s, time.perf_counter() - sent_at)


def _parse_response(data: bytes) -> tuple[str, int, int]:
    """Return the text (empty for a stream), and the numbers of prompt and output tokens."""
    events = [line[6:] for line in data.splitlines() if line.startswith(b"data: {")]
    response = json.loads(events[-1] if events else data)
    if not (usage := response.get("usage")):
        raise ValueError(f"the response ended without `usage`: {response}")
    text = "" if events else response["choices"][0]["message"]["content"]
    return text, usage["prompt_tokens"], usage["completion_tokens"]
