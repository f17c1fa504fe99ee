"""Base class for parsers that stream text unchanged and parse it once generation ends."""

from handlers.processing.output_parser import ParsedDelta, TrimmingParser


class BufferedOutputParser(TrimmingParser):
    """Accumulates the completion in `text`, for a subclass's `extract_fields`."""

    def __init__(self) -> None:
        super().__init__()
        self._chunks: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._chunks)

    def parse_delta(self, text: str, *, final: bool) -> ParsedDelta:
        delta = super().parse_delta(text, final=final)
        self._chunks.append(delta.text)
        return delta
