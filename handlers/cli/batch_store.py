"""Crash-safe storage of a batch's records.

Each record is appended to the journal when it completes. It is also appended to the output once
all earlier records are there. An output that is not a prefix of the result, as after an edit of
the input, is replaced atomically when the run finishes.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import chain
from pathlib import Path
from stat import S_IMODE
from typing import NamedTuple

from filelock import FileLock, Timeout

from handlers.cli.batch_files import (
    Json,
    JsonlFile,
    get_journal_path,
    get_lock_path,
    move_to_backup,
)
from handlers.cli.batch_index import JOURNAL_VERSION, RecordIndex, load_index
from handlers.cli.batch_input import RequestKey
from handlers.cli.console import CommandError


class BatchResult(NamedTuple):
    key: RequestKey
    record: Json
    is_rejected: bool = False  # whether `record` is an error that a retry would repeat


class BatchSummary(NamedTuple):
    num_succeeded: int
    num_failed: int
    num_retryable: int  # a subset of the failed requests
    num_unmatched: int  # responses in the journal whose requests are no longer in the input


class BatchStore:
    """The output and its journal. Call `select_pending`, `add_result`, then `finish_output`."""

    def __init__(self, path: Path, line_numbers: dict[RequestKey, int], restart: bool) -> None:
        self.output, self.journal = JsonlFile(path), JsonlFile(get_journal_path(path))
        self._line_numbers, self._keys = line_numbers, list(line_numbers)
        if not path.exists():
            load_index(self.output, self.journal)  # Raises instead of deleting an unrelated file.
            self.journal.path.unlink(missing_ok=True)
            path.touch()
        self._file_mode = S_IMODE(path.stat().st_mode)
        # A restart modifies no file until a request succeeds.
        has_content = path.stat().st_size > 0 or self.journal.path.exists()
        self.is_restart_deferred = restart and has_content
        self._deferred_results: list[BatchResult] = []
        self.index = RecordIndex() if restart else load_index(self.output, self.journal)
        if self.index.get_response_keys() and self.index.locations.keys().isdisjoint(line_numbers):
            raise CommandError(
                f"no record of {path} matches a line of the input file; "
                "use another --output, or pass --restart to replace it"
            )
        self.pending_keys: set[RequestKey] = set()
        self._target: Json = {}
        self._rejection_scope = ""
        # The number of records in the output, or None if it must be replaced instead of extended.
        num_records = len(self.index.output_keys)
        is_prefix = self.index.output_keys == self._keys[:num_records]
        self._num_written = num_records if is_prefix else None

    def set_target(self, target: Json, settings_json: str) -> None:
        """Set the source of new results. Rejections by another target or settings are retried."""
        self._target = target
        self._rejection_scope = json.dumps([target, settings_json], sort_keys=True)

    def select_pending(self) -> None:
        """Set `pending_keys` to the requests that have no record, or a retryable error."""
        self.pending_keys = {
            key for key in self._keys if key not in self.index.locations or self._is_retryable(key)
        }

    def add_result(self, result: BatchResult) -> None:
        if self.is_restart_deferred:
            self._deferred_results.append(result)
            if "reply" in result.record:
                move_to_backup(self.output.path)
                self.is_restart_deferred = False
                for deferred_result in self._deferred_results:
                    self.add_result(deferred_result)
            return
        key, record, is_rejected = result
        if self.index.target != self._target:
            self._append_header(_make_header(self._target))
            self.index.target = self._target
        entry = {"occurrence": key.occurrence, "record": record}
        self.index.add_record(key, record, self.journal.append_object(entry), in_journal=True)
        if is_rejected:
            self.journal.append_object({"rejection": self._hash_error(key)})
        self.pending_keys.discard(key)
        self._extend_output()

    def sync_writes(self) -> None:
        self.journal.sync_writes()

    def finish_output(self) -> BatchSummary:
        """Make the output match the input, then remove its records from the journal."""
        self.journal.sync_writes()
        self.output.sync_writes()
        self.close()
        # Count what the files contain, because another process may have modified them.
        header = _make_header(self.index.target)
        self.index = load_index(self.output, self.journal)
        locations = self.index.locations
        if num_missing := sum(key not in locations for key in self._keys):
            raise CommandError(
                f"{num_missing} of {len(self._keys)} records are missing, because the input or "
                f"{self.output.path} was modified during the run"
            )
        unmatched_keys = [
            key for key in self.index.get_response_keys() if key not in self._line_numbers
        ]
        if not self._is_output_final():
            self._copy_to_journal(unmatched_keys, header)
            self.output.replace_objects(map(self._read_record, self._keys))
        failed_keys = [key for key in self._keys if locations[key].error is not None]
        rejected_keys = [key for key in failed_keys if not self._is_retryable(key)]
        if self.journal.path.exists():
            rejections = ({"rejection": self._hash_error(key)} for key in rejected_keys)
            unmatched_entries = map(self._read_journal_entry, unmatched_keys)
            self.journal.replace_objects(chain([header], rejections, unmatched_entries))
        return BatchSummary(
            num_succeeded=len(self._keys) - len(failed_keys),
            num_failed=len(failed_keys),
            num_retryable=len(failed_keys) - len(rejected_keys),
            num_unmatched=len(unmatched_keys),
        )

    def close(self) -> None:
        self.output.close()
        self.journal.close()

    def _append_header(self, header: Json) -> None:
        # The journal contains responses, so it is created with the output's permissions.
        self.journal.path.touch(self._file_mode)
        self.journal.append_object(header)

    def _extend_output(self) -> None:
        while self._num_written is not None and self._num_written < len(self._keys):
            key = self._keys[self._num_written]
            if key in self.pending_keys:
                return
            if not self.index.is_output_terminated:
                os.truncate(self.output.path, self.index.output_end_offset)
                self.index.is_output_terminated = True
            self.output.append_object(self._read_record(key))
            self._num_written += 1

    def _is_output_final(self) -> bool:
        if self.index.output_keys != self._keys or not self.index.is_output_terminated:
            return False
        locations = map(self.index.locations.__getitem__, self._keys)
        return all(
            not location.in_journal and (location.error is None or location.line_number == number)
            for location, number in zip(locations, self._line_numbers.values(), strict=True)
        )

    def _copy_to_journal(self, keys: list[RequestKey], header: Json) -> None:
        """Save the records of `keys`, which the next output will not contain."""
        if keys := [key for key in keys if not self.index.locations[key].in_journal]:
            self._append_header(header)
        for key in keys:
            offset = self.journal.append_object(self._read_journal_entry(key))
            location = self.index.locations[key]
            self.index.locations[key] = location._replace(in_journal=True, offset=offset)
        self.journal.sync_writes()

    def _read_record(self, key: RequestKey) -> Json:
        location = self.index.locations[key]
        if location.in_journal:
            record = self.journal.read_object(location.offset)["record"]
        else:
            record = self.output.read_object(location.offset)
        if location.error is not None:
            record["line"] = self._line_numbers[key]
        return record

    def _read_journal_entry(self, key: RequestKey) -> Json:
        return {"occurrence": key.occurrence, "record": self._read_record(key)}

    def _is_retryable(self, key: RequestKey) -> bool:
        is_error = self.index.locations[key].error is not None
        return is_error and self._hash_error(key) not in self.index.rejections

    def _hash_error(self, key: RequestKey) -> str:
        text = json.dumps([self._rejection_scope, key.digest, self.index.locations[key].error])
        return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


@contextmanager
def open_store(
    path: Path, line_numbers: dict[RequestKey, int], restart: bool
) -> Iterator[BatchStore]:
    """Lock the output at `path` and load it. The lock is released even if the process is killed."""
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(get_lock_path(path), timeout=0))
        except Timeout:
            raise CommandError(
                f"--output: another `handlers batch` is writing {path}; "
                "wait for it to exit, or use another --output"
            ) from None
        yield stack.enter_context(closing(BatchStore(path, line_numbers, restart)))


def _make_header(target: Json | None) -> Json:
    return {"version": JOURNAL_VERSION, "target": target}
