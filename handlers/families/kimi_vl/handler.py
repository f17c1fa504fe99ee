"""Handler for Kimi-VL: a native-resolution MoonViT encoder and a DeepSeek-V3 decoder."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from PIL import Image

from handlers.checkpoint import Weights
from handlers.families.kimi_vl.grounding import GroundingParser
from handlers.families.kimi_vl.resizing import Resizer
from handlers.families.shared.moonshot import MoonshotHandler
from handlers.families.shared.reasoning import ReasoningParser, strip_reasoning
from handlers.models.vision.moonvit import load_moonvit_encoder
from handlers.models.vision.pixels import Normalizer, to_tensor
from handlers.processing.multimodal import PlaceholderLayout, ProcessedMedia, ProcessedMessage
from handlers.processing.output_parser import OutputParser
from handlers.request import Message, Parameters
from handlers.worker.model_runner import ModelRunner

# These are not added tokens: each is encoded as several regular tokens.
THINK, END_THINK = "◁think▷", "◁/think▷"

_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"


class EndpointHandler(MoonshotHandler):
    split_pattern = (
        r"[\p{Han}]+"
        f"|{_BEFORE_WORD}{_UPPER}*{_LOWER}+{_CONTRACTION}"
        f"|{_BEFORE_WORD}{_UPPER}+{_LOWER}*{_CONTRACTION}"
        r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    num_special_tokens = 256
    default_max_new_tokens = 2048  # no config key identifies the Thinking variants

    def load_model(self, weights: Weights) -> ModelRunner:
        preprocessor = self.checkpoint.read_json("preprocessor_config.json")
        self.normalize = Normalizer.from_config(preprocessor)
        self.vision_encoder = load_moonvit_encoder(
            self.checkpoint.config, weights, self.device_config
        )
        self.resizer = Resizer(
            self.vision_encoder.patch_size,
            self.vision_encoder.token_size,
            preprocessor.get("in_token_limit", 4096),
            preprocessor.get("pad_input", True),
        )
        self.encoder_memory_bytes = self.vision_encoder.estimate_peak_bytes(
            self.resizer.max_patches
        )
        return self.load_language_model(weights, "deepseek_v3")

    def preprocess_image(self, image: Image.Image, options: None) -> ProcessedMedia:
        resized = self.resizer.resize_image(image)
        num_tokens = self.vision_encoder.count_tokens(*resized.size)
        return ProcessedMedia(
            PlaceholderLayout((self.placeholder_token,), (num_tokens,), image.size),
            to_tensor(resized),
        )

    def process_messages(
        self, messages: Sequence[Message], parameters: Any
    ) -> list[ProcessedMessage]:
        return [
            _strip_message_reasoning(message) if message.role == "assistant" else message
            for message in super().process_messages(messages, parameters)
        ]

    def create_output_parser(
        self, parameters: Parameters, layouts: Sequence[PlaceholderLayout]
    ) -> OutputParser:
        size = layouts[-1].original_size if layouts else None
        return ReasoningParser(GroundingParser(size), THINK, END_THINK)


def _strip_message_reasoning(message: ProcessedMessage) -> ProcessedMessage:
    parts = (
        strip_reasoning(part, END_THINK) if isinstance(part, str) else part
        for part in message.parts
    )
    return replace(message, parts=tuple(parts))
