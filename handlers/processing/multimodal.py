"""The types of processed media, and their placeholders in a prompt."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

from handlers.engine.types import Prompt
from handlers.errors import RequestError
from handlers.worker.types import EncoderInput


@dataclass(frozen=True)
class PlaceholderLayout:
    """The media metadata that prompt building and output parsing need."""

    # The prompt text of each image or clip, with one placeholder token per placeholder range.
    placeholder_texts: tuple[str, ...]
    placeholder_lengths: tuple[int, ...]  # token count of each placeholder range, in order
    original_size: tuple[int, int] | None = None  # (width, height), after EXIF rotation
    resized_size: tuple[int, int] | None = None  # the encoder's input size, if the parser needs it


@dataclass(frozen=True)
class ProcessedMedia:
    layout: PlaceholderLayout
    inputs: Any  # the encoder's input; keep pixels as uint8, because it may wait in a queue


@dataclass(frozen=True)
class MultiModalFeature:
    """Processed media that can be inserted into a prompt."""

    layout: PlaceholderLayout
    encoder_input: EncoderInput  # `placeholder_ranges` is empty until the prompt is tokenized


@dataclass(frozen=True)
class ProcessedMessage:
    role: str
    parts: tuple[str | MultiModalFeature, ...]  # text parts are escaped


def count_tensor_bytes(value: Any) -> int:
    """Return the size of the tensors and arrays in nested containers and dataclasses."""
    if hasattr(value, "nbytes"):
        return value.nbytes
    if is_dataclass(value):
        value = [getattr(value, field.name) for field in fields(value)]
    elif isinstance(value, Mapping):
        value = list(value.values())
    return sum(map(count_tensor_bytes, value)) if isinstance(value, list | tuple) else 0


def concatenate_frames(frames: Sequence[ProcessedMedia]) -> ProcessedMedia:
    """Combine `frames` into one item. It has a list as `inputs` and the last frame's sizes."""
    layouts = [frame.layout for frame in frames]
    texts = tuple(text for layout in layouts for text in layout.placeholder_texts)
    lengths = tuple(length for layout in layouts for length in layout.placeholder_lengths)
    combined_layout = PlaceholderLayout(
        texts, lengths, layouts[-1].original_size, layouts[-1].resized_size
    )
    return ProcessedMedia(combined_layout, [frame.inputs for frame in frames])


def expand_placeholders(
    token_ids: list[int], placeholder_token_id: int, features: Sequence[MultiModalFeature]
) -> Prompt:
    """Replace each placeholder token with a range of the length that its feature specifies."""
    placeholder_indices = [
        index for index, token_id in enumerate(token_ids) if token_id == placeholder_token_id
    ]
    num_expected = sum(len(feature.layout.placeholder_lengths) for feature in features)
    if len(placeholder_indices) != num_expected:
        raise RequestError(
            f"inputs: the chat template rendered {len(placeholder_indices)} of {num_expected} "
            "media placeholders; put the media in a user message"
        )
    expanded_ids: list[int] = []
    encoder_inputs = []
    start, remaining_indices = 0, iter(placeholder_indices)
    for feature in features:
        ranges = []
        lengths = feature.layout.placeholder_lengths
        for length, index in zip(lengths, remaining_indices, strict=False):
            expanded_ids += token_ids[start:index]
            ranges.append(range(len(expanded_ids), len(expanded_ids) + length))
            expanded_ids += [0] * length
            start = index + 1
        encoder_inputs.append(replace(feature.encoder_input, placeholder_ranges=tuple(ranges)))
    return Prompt(expanded_ids + token_ids[start:], tuple(encoder_inputs))


def truncate_prompt(prompt: Prompt, num_tokens: int) -> Prompt:
    """Keep the last `num_tokens` tokens. Raise `RequestError` if that splits a media item."""
    offset = max(len(prompt.token_ids) - num_tokens, 0)
    kept_inputs = [
        encoder_input
        for encoder_input in prompt.encoder_inputs
        if encoder_input.placeholder_ranges[-1].stop > offset
    ]
    if kept_inputs and (media_start := kept_inputs[0].placeholder_ranges[0].start) < offset:
        raise RequestError(
            f"truncate: keeping {num_tokens} tokens would split a media item; "
            f"set it to {len(prompt.token_ids) - media_start} to keep the whole item"
        )
    shifted_inputs = (
        replace(
            encoder_input,
            placeholder_ranges=tuple(
                range(span.start - offset, span.stop - offset)
                for span in encoder_input.placeholder_ranges
            ),
        )
        for encoder_input in kept_inputs
    )
    return replace(
        prompt, token_ids=prompt.token_ids[offset:], encoder_inputs=tuple(shifted_inputs)
    )
