"""Incremental parsers that turn raw model output into completion text and response fields."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(slots=True)
class ParsedDelta:
    text: str = ""
    reasoning: str = ""


class OutputParser:
    """Parses one completion. The base class passes text through unchanged.

    A non-streaming response is the concatenation of the deltas.
    """

    def parse_delta(self, text: str, *, final: bool) -> ParsedDelta:
        """Consume raw `text` and return the output that cannot change. `final` flushes buffers."""
        return ParsedDelta(text)

    def extract_fields(self, token_ids: list[int]) -> dict[str, Any]:
        """Return the family's extra response fields. Called after the final delta."""
        return {}


class WhitespaceTrimmer:
    """Incremental `str.strip`."""

    def __init__(self) -> None:
        self._started = False
        self._pending_whitespace: list[str] = []

    def trim(self, text: str) -> str:
        text = text if self._started else text.lstrip()
        if not (stripped := text.rstrip()):
            self._pending_whitespace.append(text)
            return ""
        whitespace = "".join(self._pending_whitespace)
        self._pending_whitespace, self._started = [text[len(stripped) :]], True
        return whitespace + stripped


class TrimmingParser(OutputParser):
    """Removes the completion's leading and trailing whitespace."""

    def __init__(self) -> None:
        self._trimmer = WhitespaceTrimmer()

    def parse_delta(self, text: str, *, final: bool) -> ParsedDelta:
        return ParsedDelta(self._trimmer.trim(text))


class ConstrainedParser(OutputParser):
    """Takes the text from the constraint's parser and the extra fields from the family's parser.

    The family's parser could alter the text, which must match the constraint exactly.
    """

    def __init__(
        self,
        create_constraint_parser: Callable[[], OutputParser],
        create_family_parser: Callable[[], OutputParser],
    ) -> None:
        self._constraint_parser = create_constraint_parser()
        self._family_parser = create_family_parser()

    def parse_delta(self, text: str, *, final: bool) -> ParsedDelta:
        delta = self._constraint_parser.parse_delta(text, final=final)
        self._family_parser.parse_delta(delta.text, final=final)
        return delta

    def extract_fields(self, token_ids: list[int]) -> dict[str, Any]:
        return self._family_parser.extract_fields(token_ids)
