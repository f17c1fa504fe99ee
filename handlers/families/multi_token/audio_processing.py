"""Audio preprocessing for Whisper, CLAP and MERT, with transformers' feature extractors."""

from typing import Any

import numpy as np
import torch
from torch.nn import functional

from handlers.checkpoint import Checkpoint
from handlers.errors import CheckpointError, RequestError
from handlers.families.multi_token.processor import ModalityProcessor, PreprocessedInput
from handlers.media import MediaItem
from handlers.models.multi_token.audio import MERT_NUM_FRAMES

CODEC_PADDING_S = 0.15  # decoded AAC and MP3 audio is slightly longer than the recording


class _AudioProcessor(ModalityProcessor):
    extractor_class_name: str
    max_duration_s = float("inf")

    def __init__(self, checkpoint: Checkpoint, encoder_config: Any) -> None:
        import transformers

        checkpoint.require_file("preprocessor_config.json")
        extractor_class = getattr(transformers, self.extractor_class_name)
        self._extractor = extractor_class.from_dict(
            checkpoint.read_json("preprocessor_config.json")
        )
        self._sampling_rate = self._extractor.sampling_rate

    def preprocess_item(self, item: MediaItem) -> PreprocessedInput:
        samples = item.decode_audio(self._sampling_rate)
        duration_s = len(samples) / self._sampling_rate
        if duration_s > self.max_duration_s + CODEC_PADDING_S:
            raise RequestError(
                f"{item.field}: the audio duration is {duration_s:.1f} s, but the encoder's limit "
                f"is {self.max_duration_s:.3g} s; split it into shorter clips"
            )
        batch = self._extractor(samples, sampling_rate=self._sampling_rate, return_tensors="pt")
        return PreprocessedInput(batch[self._extractor.model_input_names[0]][0].float())


class WhisperProcessor(_AudioProcessor):
    extractor_class_name = "WhisperFeatureExtractor"

    def __init__(self, checkpoint: Checkpoint, encoder_config: Any) -> None:
        super().__init__(checkpoint, encoder_config)
        self.max_duration_s = self._extractor.chunk_length


class ClapProcessor(_AudioProcessor):
    extractor_class_name = "ClapFeatureExtractor"

    def __init__(self, checkpoint: Checkpoint, encoder_config: Any) -> None:
        super().__init__(checkpoint, encoder_config)
        if self._extractor.truncation != "fusion":
            raise CheckpointError(
                f"encoder: {checkpoint.name} has truncation {self._extractor.truncation!r}, "
                "but this adapter requires a fused CLAP model with truncation 'fusion'"
            )
        self._extractor._random_mel_fusion = _fuse_mel_deterministically


class MertProcessor(_AudioProcessor):
    extractor_class_name = "Wav2Vec2FeatureExtractor"

    def __init__(self, checkpoint: Checkpoint, encoder_config: Any) -> None:
        super().__init__(checkpoint, encoder_config)
        self._min_samples = _count_input_samples(encoder_config, 1)
        max_samples = _count_input_samples(encoder_config, MERT_NUM_FRAMES)
        self.max_duration_s = max_samples / self._sampling_rate

    def preprocess_item(self, item: MediaItem) -> PreprocessedInput:
        samples = super().preprocess_item(item).values
        padding = max(self._min_samples - len(samples), 0)
        return PreprocessedInput(functional.pad(samples, (0, padding)))


def _fuse_mel_deterministically(
    mel: np.ndarray, total_frames: int, chunk_frames: int
) -> np.ndarray:
    """Stack the downsampled spectrogram and three crops, each at the center of its random range."""
    size = (chunk_frames, mel.shape[1])
    downsampled = functional.interpolate(torch.tensor(mel)[None, None], size, mode="bilinear")
    starts = [(total_frames - chunk_frames + 1) * numerator // 6 for numerator in (1, 3, 5)]
    crops = [mel[start : start + chunk_frames] for start in starts]
    return np.stack([downsampled[0, 0].numpy(), *crops])


def _count_input_samples(config: Any, num_frames: int) -> int:
    """Return the number of samples from which the convolution stack produces `num_frames`."""
    length = num_frames
    for kernel_size, stride in zip(config.conv_kernel[::-1], config.conv_stride[::-1], strict=True):
        length = (length - 1) * stride + kernel_size
    return length
