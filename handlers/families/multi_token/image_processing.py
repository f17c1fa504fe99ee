"""Image and video preprocessing for CLIP and X-CLIP."""

from typing import Any

import torch
from PIL import Image

from handlers.checkpoint import Checkpoint
from handlers.errors import RequestError
from handlers.families.multi_token.processor import ModalityProcessor, PreprocessedInput
from handlers.media import MediaItem
from handlers.models.vision.pixels import to_tensor
from handlers.request import Parameters

MAX_ASPECT_RATIO = 16


class CenterCropper:
    """Resizes the shortest edge with PIL, then takes a square center crop."""

    def __init__(self, preprocessor_config: dict[str, Any], crop_size: int) -> None:
        size = preprocessor_config.get("size", crop_size)
        self._shortest_edge = size["shortest_edge"] if isinstance(size, dict) else size
        resample = preprocessor_config.get("resample", Image.Resampling.BICUBIC)
        self._resample = Image.Resampling(resample)
        self._crop_size = crop_size

    def crop_image(self, image: Image.Image) -> torch.Tensor:
        shortest_edge = min(image.size)
        # Upscaling an entire image with an extreme aspect ratio would allocate gigabytes.
        if max(image.size) > shortest_edge * MAX_ASPECT_RATIO:
            image = _crop_center(image, shortest_edge * MAX_ASPECT_RATIO)
        width, height = (self._shortest_edge * length // shortest_edge for length in image.size)
        resized = image.resize((width, height), self._resample)
        return to_tensor(_crop_center(resized, self._crop_size))


class ClipProcessor(ModalityProcessor):
    def __init__(self, checkpoint: Checkpoint, encoder_config: Any) -> None:
        preprocessor_config = checkpoint.read_json("preprocessor_config.json")
        self._cropper = CenterCropper(preprocessor_config, encoder_config.image_size)

    def preprocess_item(self, item: Image.Image) -> PreprocessedInput:
        return PreprocessedInput(self._cropper.crop_image(item))


class XClipProcessor(ModalityProcessor):
    def __init__(self, checkpoint: Checkpoint, encoder_config: Any) -> None:
        preprocessor_config = checkpoint.read_json("preprocessor_config.json")
        self._cropper = CenterCropper(preprocessor_config, encoder_config.image_size)
        self._num_frames = encoder_config.num_frames

    def validate_parameters(self, parameters: Parameters) -> None:
        if (
            "num_frames" in parameters.model_fields_set
            and parameters.num_frames != self._num_frames
        ):
            raise RequestError(
                f"num_frames: this encoder requires {self._num_frames} frames, "
                f"got {parameters.num_frames}; omit it"
            )

    def preprocess_item(self, item: MediaItem) -> PreprocessedInput:
        # The reference implementation samples consecutive frames at a random offset, but X-CLIP
        # was trained on uniformly sampled frames.
        images = item.open_video().sample_uniform_frames(self._num_frames)
        frames = [self._cropper.crop_image(image) for image in images]
        # A video with too few frames repeats them.
        frame_indices = torch.arange(self._num_frames) * len(frames) // self._num_frames
        return PreprocessedInput(torch.stack(frames)[frame_indices])


def _crop_center(image: Image.Image, max_length: int) -> Image.Image:
    width, height = (min(length, max_length) for length in image.size)
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return image.crop((left, top, left + width, top + height))
