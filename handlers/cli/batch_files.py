"""JSONL files with appends, reads by offset and atomic replacement, and their companion paths."""

import glob
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from handlers.cli.console import CommandError

Json = dict[str, Any]
BACKUP_INFIX = ".restart-"


class JsonlFile:
    """A JSONL file that is opened on first use. It is not thread-safe."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._reader: BinaryIO | None = None
        self._writer: BinaryIO | None = None

    def iter_lines(self) -> Iterator[tuple[int, bytes, Json | None]]:
        """Yield each line's offset, its bytes, and its object or None if it is not one."""
        if not self.path.exists():
            return
        offset = 0
        with self.path.open("rb") as file:
            for data in file:
                yield offset, data, _decode_line(data)
                offset += len(data)

    def read_object(self, offset: int) -> Json:
        if self._reader is None:
            self._reader = self.path.open("rb")
        self._reader.seek(offset)
        if (value := _decode_line(self._reader.readline())) is None:
            raise CommandError(f"{self.path} was modified during the run")
        return value

    def append_object(self, value: Json) -> int:
        """Append `value`, flush it to the operating system, and return its offset."""
        with self._translate_write_errors():
            if self._writer is None:
                self._writer = self.path.open("a+b")
                if self._writer.tell():
                    self._writer.seek(-1, os.SEEK_END)
                    if self._writer.read() != b"\n":
                        self._writer.write(b"\n")
            offset = self._writer.tell()
            self._writer.write(_encode_line(value))
            self._writer.flush()
        return offset

    def sync_writes(self) -> None:
        if self._writer is not None:
            with self._translate_write_errors():
                os.fsync(self._writer.fileno())

    def replace_objects(self, values: Iterable[Json]) -> None:
        """Replace the file atomically. `values` may read from the current file."""
        temporary_path = get_temporary_path(self.path)
        with self._translate_write_errors():
            try:
                with temporary_path.open("wb") as file:
                    if self.path.exists():
                        shutil.copymode(self.path, temporary_path)
                    file.writelines(map(_encode_line, values))
                    file.flush()
                    os.fsync(file.fileno())
                self.close()
                temporary_path.replace(self.path)
            finally:
                temporary_path.unlink(missing_ok=True)
        _sync_directory(self.path.parent)

    def close(self) -> None:
        for file in filter(None, (self._reader, self._writer)):
            with suppress(OSError):  # `close` repeats a flush that has already raised.
                file.close()
        self._reader = self._writer = None

    @contextmanager
    def _translate_write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CommandError(f"cannot write {self.path}: {error.strerror}") from None


def get_journal_path(output_path: Path) -> Path:
    return output_path.with_name(f"{output_path.name}.journal")


def get_lock_path(output_path: Path) -> Path:
    return output_path.with_name(f".{output_path.name}.lock")


def get_temporary_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.tmp")


def find_backups(output_path: Path) -> dict[int, Path]:
    """Return the outputs that `--restart` has renamed, by their sequence number."""
    prefix = output_path.name + BACKUP_INFIX
    return {
        int(suffix): path
        for path in sorted(output_path.parent.glob(f"{glob.escape(prefix)}*"))
        if (suffix := path.name.removeprefix(prefix)).isdecimal()
    }


def list_managed_paths(output_path: Path) -> list[Path]:
    """Return every path that a run on `output_path` may overwrite or delete."""
    paths = [output_path, *find_backups(output_path).values()]
    paths += [get_journal_path(path) for path in paths]
    return [*paths, *map(get_temporary_path, paths), get_lock_path(output_path)]


def move_to_backup(output_path: Path) -> None:
    """Rename the output and its journal, and create an empty output with the same permissions."""
    number = max(find_backups(output_path), default=0) + 1
    backup_path = output_path.with_name(f"{output_path.name}{BACKUP_INFIX}{number}")
    # The journal moves first, because a journal without an output is discarded.
    with suppress(FileNotFoundError):
        get_journal_path(output_path).rename(get_journal_path(backup_path))
    output_path.rename(backup_path)
    output_path.touch()
    shutil.copymode(backup_path, output_path)


def delete_backups(output_path: Path) -> None:
    for path in find_backups(output_path).values():
        get_journal_path(path).unlink(missing_ok=True)
        path.unlink()


def _encode_line(value: Json) -> bytes:
    # backslashreplace writes a lone surrogate as \uXXXX, which is a valid JSON escape.
    return (json.dumps(value, ensure_ascii=False) + "\n").encode(errors="backslashreplace")


def _decode_line(data: bytes) -> Json | None:
    try:
        value = json.loads(data)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def _sync_directory(directory: Path) -> None:
    """Make a rename durable. Windows and some network file systems do not support this."""
    with suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
