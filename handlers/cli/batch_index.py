"""Indexes the records in a batch's output and journal by request.

The output has one record per request, in input order. The journal has three kinds of entry:

- `{"version", "target"}`: the model and settings that produce the responses. The last one applies.
- `{"occurrence", "record"}`: a record, in completion order.
- `{"rejection"}`: the hash of an error that a retry would repeat.
"""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from handlers.cli.batch_files import Json, JsonlFile
from handlers.cli.batch_input import RequestKey
from handlers.cli.console import CommandError

JOURNAL_VERSION = 1
RECORD_PREFIX, JOURNAL_PREFIX = b'{"digest": "', b'{"version": '
DIGEST_PATTERN = re.compile(re.escape(RECORD_PREFIX) + rb'([0-9a-f]{12})"')


class RecordLocation(NamedTuple):
    in_journal: bool
    offset: int
    error: str | None
    line_number: int | None  # the `line` of an error record


@dataclass
class RecordIndex:
    """Stores offsets instead of responses, so that its size is independent of theirs."""

    locations: dict[RequestKey, RecordLocation] = field(default_factory=dict)
    target: Json | None = None
    rejections: set[str] = field(default_factory=set)
    # The key of each output line up to the last record; None for a blank or corrupt line.
    output_keys: list[RequestKey | None] = field(default_factory=list)
    output_end_offset: int = 0  # the end of the last record
    is_output_terminated: bool = True  # whether the output ends with a record and a newline
    num_corrupt_lines: int = 0

    def add_record(self, key: RequestKey, record: Json, offset: int, *, in_journal: bool) -> None:
        """Index `record`. It replaces a different error for `key`, but never a response."""
        error = None if "reply" in record else str(record["error"])
        previous = self.locations.get(key)
        if previous is None or previous.error not in (None, error):
            self.locations[key] = RecordLocation(in_journal, offset, error, record.get("line"))

    def get_response_keys(self) -> list[RequestKey]:
        return [key for key, location in self.locations.items() if location.error is None]


def load_index(output: JsonlFile, journal: JsonlFile) -> RecordIndex:
    index = RecordIndex()
    _index_output(index, output)
    _index_journal(index, journal)
    return index


def _index_output(index: RecordIndex, output: JsonlFile) -> None:
    digest_counts: Counter[str] = Counter()
    num_lines_to_last_record = 0
    unrecognized_line_number = None
    for number, (offset, data, record) in enumerate(output.iter_lines(), 1):
        key = None
        if record is not None:
            if not isinstance(record.get("digest"), str) or not record.keys() & {"reply", "error"}:
                raise _make_format_error(output, number)
            key = RequestKey(record["digest"], digest_counts[record["digest"]])
            digest_counts[key.digest] += 1
            index.add_record(key, record, offset, in_journal=False)
            num_lines_to_last_record, index.output_end_offset = number, offset + len(data)
        elif data.strip():
            index.num_corrupt_lines += 1
            if match := DIGEST_PATTERN.match(data):  # Later duplicates keep their occurrence.
                digest_counts[match[1].decode()] += 1
            elif RECORD_PREFIX not in data and not _is_partial_write(data, RECORD_PREFIX):
                unrecognized_line_number = unrecognized_line_number or number
        index.output_keys.append(key)
        index.is_output_terminated = key is not None and data.endswith(b"\n")
    del index.output_keys[num_lines_to_last_record:]
    if unrecognized_line_number and not index.locations:
        raise _make_format_error(output, unrecognized_line_number)


def _index_journal(index: RecordIndex, journal: JsonlFile) -> None:
    for offset, data, entry in journal.iter_lines():
        match entry:
            case {"version": version, "target": target} if version == JOURNAL_VERSION:
                index.target = target
            case {"occurrence": int(occurrence), "record": {"digest": str(digest)} as record}:
                index.add_record(RequestKey(digest, occurrence), record, offset, in_journal=True)
            case {"rejection": str(rejection)}:
                index.rejections.add(rejection)
            case None if offset or _is_partial_write(data, JOURNAL_PREFIX):
                pass  # An interrupted write. Its request is still pending.
            case _:
                raise CommandError(
                    f"{journal.path} is not a version {JOURNAL_VERSION} batch journal; "
                    "move it, or use another --output"
                )


def _is_partial_write(data: bytes, expected_prefix: bytes) -> bool:
    # A file system can fill unwritten blocks with NUL bytes after a power failure.
    return expected_prefix.startswith(data.rstrip(b"\0\r\n")[: len(expected_prefix)])


def _make_format_error(output: JsonlFile, line_number: int) -> CommandError:
    return CommandError(
        f"line {line_number} of {output.path} is not a batch record; delete that line, "
        "use another --output, or pass --restart to replace the file"
    )
