"""Magma's output parser: completion text, grounding fields and robot actions."""

import re
from dataclasses import dataclass
from typing import Any

from handlers.engine.detokenizer import split_partial_match
from handlers.families.magma.actions import ACTION_DIM, ActionStats, decode_action
from handlers.families.magma.grounding import parse_grounding
from handlers.families.shared.coordinates import Size
from handlers.processing.output_parser import OutputParser, ParsedDelta, WhitespaceTrimmer

BOX_TAGS = ("<box>", "</box>")
_BOX_TAG = re.compile("|".join(BOX_TAGS))


@dataclass(kw_only=True)
class MagmaParser(OutputParser):
    """Removes box tags but keeps the coordinates, which are usually the entire completion."""

    image_size: Size | None  # of the last image in the prompt
    trace_scale: int
    num_base_tokens: int
    stop_token_ids: frozenset[int]
    action_stats: ActionStats | None

    def __post_init__(self) -> None:
        self._raw_chunks: list[str] = []
        self._pending_text = ""
        self._trimmer = WhitespaceTrimmer()

    def parse_delta(self, text: str, *, final: bool) -> ParsedDelta:
        self._raw_chunks.append(text)
        text = self._pending_text + text
        text, self._pending_text = (text, "") if final else split_partial_match(text, BOX_TAGS)
        return ParsedDelta(self._trimmer.trim(_BOX_TAG.sub("", text)))

    def extract_fields(self, token_ids: list[int]) -> dict[str, Any]:
        text = "".join(self._raw_chunks)
        fields = parse_grounding(text, self.image_size, self.trace_scale) if self.image_size else {}
        # Action tokens decode to rare strings that do not encode back to the same ids, so the
        # action is decoded from `token_ids`.
        has_stop_token = not self.stop_token_ids.isdisjoint(token_ids[-1:])
        action_token_ids = token_ids[-ACTION_DIM - 1 : -1] if has_stop_token else token_ids
        if action := decode_action(action_token_ids, self.num_base_tokens):
            stats = self.action_stats
            fields["robot_action"] = stats.denormalize_action(action) if stats else action
        return fields
