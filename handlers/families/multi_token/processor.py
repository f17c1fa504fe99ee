"""The interface of multi_token's preprocessors, and the document preprocessor."""

from dataclasses import dataclass
from typing import Any

import torch
from tokenizers import Tokenizer

from handlers.checkpoint import Checkpoint
from handlers.media import MediaItem
from handlers.processing.tokenization import tokenize_prefix
from handlers.request import Parameters


@dataclass(frozen=True)
class PreprocessedInput:
    values: torch.Tensor  # pixels, a spectrogram, samples or token ids, without a batch dimension
    is_truncated: bool = False  # the item exceeded the encoder's maximum length


class ModalityProcessor:
    """Validates one media item and converts it to an encoder input on the CPU."""

    def __init__(self, checkpoint: Checkpoint, encoder_config: Any) -> None:
        """`checkpoint` holds the encoder's files; `encoder_config` is `ModalityEncoder.config`."""

    def validate_parameters(self, parameters: Parameters) -> None:
        """Reject parameter values that the encoder does not support."""

    def preprocess_item(self, item: Any) -> PreprocessedInput:
        """Decode and preprocess a `MediaItem` or a PIL image. Runs outside the engine thread."""
        raise NotImplementedError


class DocumentProcessor(ModalityProcessor):
    def __init__(self, checkpoint: Checkpoint, encoder_config: Any) -> None:
        self._max_length = encoder_config.max_position_embeddings
        self._tokenizer = Tokenizer.from_file(str(checkpoint.require_file("tokenizer.json")))
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._tokenizer.encode_special_tokens = True  # a literal "[SEP]" is tokenized as text

    def preprocess_item(self, item: MediaItem) -> PreprocessedInput:
        with item.open_text() as text:
            *token_ids, separator_id = tokenize_prefix(
                text, self._encode_text, self._max_length, item.scope, item.field
            )
        values = torch.tensor([*token_ids[: self._max_length - 1], separator_id])
        return PreprocessedInput(values, is_truncated=len(token_ids) >= self._max_length)

    def _encode_text(self, text: str) -> list[int]:
        # Unlike `encode`, `encode_batch` releases the GIL.
        return self._tokenizer.encode_batch([text])[0].ids
