"""Output parsers that keep a completion's text consistent with its constraint."""

from collections import deque

from handlers.processing.output_parser import OutputParser, ParsedDelta


class LeadingSpaceParser(OutputParser):
    """Removes `leading_space` from the start of the text and keeps all other whitespace."""

    def __init__(self, leading_space: str) -> None:
        self._num_chars_to_skip = len(leading_space)

    def parse_delta(self, text: str, *, final: bool) -> ParsedDelta:
        num_skipped = min(self._num_chars_to_skip, len(text))
        self._num_chars_to_skip -= num_skipped
        return ParsedDelta(text[num_skipped:])


class WordParser(OutputParser):
    """Emits text up to the last complete entry of `words`, so truncation leaves no partial word."""

    def __init__(
        self,
        words: frozenset[str],
        max_word_chars: int,
        leading_space: str,
        *,
        keep_leading_space: bool,
    ) -> None:
        self._words, self._max_word_chars = words, max_word_chars
        self._text = ""
        self._emitted_offset = 0 if keep_leading_space else len(leading_space)
        # Candidate start offsets of the current word. An entry may contain spaces, so the
        # segmentation can be ambiguous.
        self._word_starts = deque([len(leading_space)])

    def parse_delta(self, text: str, *, final: bool) -> ParsedDelta:
        scan_start, emit_start = len(self._text), self._emitted_offset
        self._text += text + " " if final else text
        for end in range(scan_start, len(self._text)):
            if self._text[end] == " " and self._is_word_end(end):
                self._word_starts.append(end + 1)
                self._emitted_offset = end
        return ParsedDelta(self._text[emit_start : self._emitted_offset])

    def _is_word_end(self, end: int) -> bool:
        while self._word_starts and end - self._word_starts[0] > self._max_word_chars:
            self._word_starts.popleft()
        return any(self._text[start:end] in self._words for start in self._word_starts)
