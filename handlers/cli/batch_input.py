"""Reads the JSONL input of `handlers batch` and identifies each request by its content."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

FORMAT_HINT = 'expected one object per line, such as {"inputs": "Hello"}'


class RequestKey(NamedTuple):
    """Identifies a request independently of its line number."""

    digest: str
    occurrence: int  # the number of earlier lines with the same digest


class RequestLine(NamedTuple):
    number: int
    key: RequestKey
    data: bytes


def read_request_lines(path: Path) -> Iterator[RequestLine]:
    digest_counts: Counter[str] = Counter()
    # surrogateescape preserves invalid UTF-8, so that only the line that contains it fails.
    with path.open(encoding="utf-8", errors="surrogateescape") as file:
        for number, text in enumerate(file, 1):
            # Concatenated files can have a BOM on any line.
            if text := text.removeprefix("\ufeff").strip():
                data = text.encode(errors="surrogateescape")
                digest = hashlib.blake2b(data, digest_size=6).hexdigest()
                yield RequestLine(number, RequestKey(digest, digest_counts[digest]), data)
                digest_counts[digest] += 1


def index_requests(path: Path) -> dict[RequestKey, int]:
    """Return the line number of each request, in input order."""
    return {line.key: line.number for line in read_request_lines(path)}
