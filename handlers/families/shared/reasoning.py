"""Parsing of the reasoning section that precedes the content of a completion."""

from typing import Any, Literal

from handlers.engine.detokenizer import split_partial_match
from handlers.processing.output_parser import OutputParser, ParsedDelta, WhitespaceTrimmer

THINK, END_THINK = "<think>", "</think>"


class ReasoningParser(OutputParser):
    """Separates the reasoning from the content, which it passes to `content_parser`.

    `starts_in_reasoning` means that the prompt ends with `start_token`. Otherwise `start_token`
    is recognized only at the start of the completion, so the content may quote both tokens. If
    generation ends before `end_token`, the whole completion is reasoning.
    """

    def __init__(
        self,
        content_parser: OutputParser,
        start_token: str,
        end_token: str,
        starts_in_reasoning: bool = False,
    ) -> None:
        self._content_parser = content_parser
        self._start_token, self._end_token = start_token, end_token
        self._state: Literal["start", "reasoning", "separator", "content"]
        self._state = "reasoning" if starts_in_reasoning else "start"
        self._trimmer = WhitespaceTrimmer()
        self._pending_text = ""

    def parse_delta(self, text: str, *, final: bool) -> ParsedDelta:
        text, self._pending_text, reasoning = self._pending_text + text, "", ""
        if self._state == "start":
            text = text.lstrip()
            if text.startswith(self._start_token):
                self._state, text = "reasoning", text.removeprefix(self._start_token)
            elif self._start_token.startswith(text) and not final:
                self._pending_text, text = text, ""
            else:
                self._state = "content"
        if self._state == "reasoning":
            reasoning, end_token, text = text.partition(self._end_token)
            if end_token:
                self._state = "separator"
            elif not final:
                reasoning, self._pending_text = split_partial_match(reasoning, [self._end_token])
        if self._state == "separator" and (text := text.lstrip()):
            self._state = "content"
        content = self._content_parser.parse_delta(text, final=final).text
        return ParsedDelta(content, self._trimmer.trim(reasoning))

    def extract_fields(self, token_ids: list[int]) -> dict[str, Any]:
        return self._content_parser.extract_fields(token_ids)


def ends_in_reasoning(prompt: str) -> bool:
    return prompt.rstrip().endswith(THINK)


def strip_reasoning(text: str, end_token: str) -> str:
    """Remove the reasoning from an earlier completion, to match the training-time history."""
    _, separator, content = text.rpartition(end_token)
    return content.lstrip() if separator else text
