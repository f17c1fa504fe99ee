"""Handler for OpenCUA: a Qwen2.5-VL encoder and a Qwen2 decoder that outputs pyautogui code."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from PIL import Image

from handlers.checkpoint import QWEN_SPLIT_PATTERN, Weights
from handlers.errors import RequestError
from handlers.families.opencua.actions import ActionParser
from handlers.families.opencua.resizing import PixelRange, smart_resize
from handlers.families.shared.moonshot import MoonshotHandler
from handlers.models.vision.pixels import Normalizer, to_tensor
from handlers.models.vision.qwen2_5_vl import load_qwen2_5_vl_encoder
from handlers.processing.multimodal import PlaceholderLayout, ProcessedMedia
from handlers.processing.output_parser import OutputParser
from handlers.request import Parameters, Request
from handlers.request.parameters import PositiveInt32
from handlers.worker.model_runner import ModelRunner

if TYPE_CHECKING:
    from handlers.smoke_tests import SmokeTest


class OpenCUAParameters(Parameters):
    min_pixels: PositiveInt32 | None = None  # None uses the checkpoint's value
    max_pixels: PositiveInt32 | None = None


class EndpointHandler(MoonshotHandler):
    parameters_class = OpenCUAParameters
    split_pattern = QWEN_SPLIT_PATTERN
    num_special_tokens = 421
    default_max_new_tokens = 512

    def load_model(self, weights: Weights) -> ModelRunner:
        preprocessor = self.checkpoint.read_json("preprocessor_config.json")
        self.normalize = Normalizer.from_config(preprocessor)
        self.pixel_range = PixelRange.from_config(preprocessor)
        config = self.checkpoint.config["vision_config"]
        self.vision_encoder = load_qwen2_5_vl_encoder(
            config, weights.with_prefix("vision_tower."), self.device_config
        )
        self.encoder_memory_bytes = self.vision_encoder.estimate_peak_bytes(
            self.pixel_range.max_pixels // self.vision_encoder.patch_size**2
        )
        return self.load_language_model(weights, "qwen2")

    def parse_request(self, body: Mapping[str, Any]) -> Request:
        request = super().parse_request(body)
        if request.parameters.enable_thinking:
            raise RequestError(
                "enable_thinking: OpenCUA has no thinking mode; "
                "omit the parameter and request a Thought section in the system prompt"
            )
        # Reject an invalid pixel range before any media is fetched.
        self.get_processor_options(request.parameters)
        return request

    def get_processor_options(self, parameters: Any) -> PixelRange:
        return self.pixel_range.apply_overrides(parameters.min_pixels, parameters.max_pixels)

    def preprocess_image(self, image: Image.Image, options: PixelRange) -> ProcessedMedia:
        encoder = self.vision_encoder
        resized = smart_resize(image.size, encoder.token_size[0], options)  # tokens are square
        lengths = (encoder.count_tokens(*resized),)
        layout = PlaceholderLayout((self.placeholder_token,), lengths, image.size, resized)
        return ProcessedMedia(layout, to_tensor(image.resize(resized, Image.Resampling.BICUBIC)))

    def create_output_parser(
        self, parameters: Parameters, layouts: Sequence[PlaceholderLayout]
    ) -> OutputParser:
        return ActionParser(layouts[-1] if layouts else None)

    def get_smoke_tests(self) -> list["SmokeTest"]:
        from handlers.families.opencua.smoke_tests import build_click_test

        return [build_click_test()]
