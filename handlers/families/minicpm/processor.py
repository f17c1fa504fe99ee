"""Converts an image, a frame group or a video into placeholder texts and resampler inputs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from PIL import Image

from handlers.errors import RequestError
from handlers.families.minicpm.parameters import MAX_INPUT_TOKENS
from handlers.families.minicpm.placeholders import (
    PACKED_FRAME_TEXT,
    VideoLayout,
    build_placeholder_text,
)
from handlers.families.minicpm.slicing import ImageSlicer, SlicedImage
from handlers.families.minicpm.video import FrameSampler
from handlers.media import MediaItem
from handlers.models.vision.minicpm import MAX_PATCHES, ResamplerInput
from handlers.processing.multimodal import PlaceholderLayout, ProcessedMedia, count_tensor_bytes


@dataclass(frozen=True)
class ProcessorOptions:
    """Every option that affects the embeddings, and therefore the encoder cache key."""

    max_slices: int
    timing: tuple[int, ...] | FrameSampler  # an image group's temporal ids, or a video's sampler


@dataclass(frozen=True)
class MiniCPMProcessor:
    slicer: ImageSlicer
    tokens_per_slice: int

    def preprocess_items(
        self, items: Sequence[MediaItem], options: ProcessorOptions
    ) -> ProcessedMedia:
        images: Iterator[Image.Image]
        layout_class: type[PlaceholderLayout]
        if isinstance(options.timing, FrameSampler):
            video = items[0].open_video()
            sampled = options.timing.sample_frames(video.num_frames, video.fps)
            images, groups = video.decode_frames(sampled.frame_indices), sampled.temporal_id_groups
            layout_class = VideoLayout
        else:
            images, groups = (item.decode_image() for item in items), [options.timing]
            layout_class = PlaceholderLayout

        placeholder_texts: list[str] = []
        inputs: list[ResamplerInput] = []
        with items[0].scope.reserve(0, items[0].field) as reservation:
            for temporal_ids in groups:
                frames = [
                    self.slicer.slice_image(image, options.max_slices)
                    for image in islice(images, len(temporal_ids))
                ]
                self._validate_group(frames, len(groups), items[0].field)
                reservation.resize(reservation.num_bytes + count_tensor_bytes(frames))
                placeholder_texts.append(build_placeholder_text(frames[0].grid))
                if layout_class is VideoLayout:  # frames sent as images are separate content parts
                    placeholder_texts += [PACKED_FRAME_TEXT] * (len(frames) - 1)
                slices_by_position = zip(*(frame.slices for frame in frames), strict=True)
                inputs += [ResamplerInput(slices, temporal_ids) for slices in slices_by_position]
        lengths = (self.tokens_per_slice,) * len(inputs)
        layout = layout_class(tuple(placeholder_texts), lengths, frames[-1].original_size)
        return ProcessedMedia(layout, inputs)

    def _validate_group(
        self, frames: Sequence[SlicedImage], num_groups: int, field_path: str
    ) -> None:
        grids = sorted({frame.grid for frame in frames})
        if len(grids) > 1:
            raise RequestError(
                f"{field_path}: the frames of this group are sliced into different grids "
                f"(columns, rows): {grids}; send frames of equal size, or set max_slice_nums to 1"
            )
        numel = sum(max(pixels.numel() for pixels in frame.slices) for frame in frames)
        num_patches = numel // (3 * self.slicer.patch_size**2)
        if num_patches > MAX_PATCHES:
            raise RequestError(
                f"{field_path}: the frames of this group have {num_patches} patches in total, "
                f"but the limit is {MAX_PATCHES}; use smaller groups"
            )
        # The first group determines a video's token count, so the rest need not be decoded.
        num_tokens = num_groups * len(frames[0].slices) * self.tokens_per_slice
        if num_tokens > MAX_INPUT_TOKENS:
            raise RequestError(
                f"{field_path}: this input requires {num_tokens} tokens, but the prompt limit is "
                f"{MAX_INPUT_TOKENS}; lower max_slice_nums or choose_fps"
            )
