"""Reports truncated documents in the response."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from handlers.processing.multimodal import PlaceholderLayout
from handlers.processing.output_parser import TrimmingParser


@dataclass(frozen=True)
class TruncatedLayout(PlaceholderLayout):
    """The layout of a document that was truncated to the encoder's maximum length."""


class TruncationParser(TrimmingParser):
    def __init__(self, layouts: Sequence[PlaceholderLayout]) -> None:
        super().__init__()
        self._truncated_indices = [
            index for index, layout in enumerate(layouts) if isinstance(layout, TruncatedLayout)
        ]

    def extract_fields(self, token_ids: list[int]) -> dict[str, Any]:
        return {"truncated_documents": self._truncated_indices} if self._truncated_indices else {}
