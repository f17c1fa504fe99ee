"""The placeholder text of images and video frames in MiniCPM-V's prompt."""

from collections.abc import Sequence
from dataclasses import dataclass

from handlers.families.minicpm.slicing import Grid
from handlers.processing.multimodal import PlaceholderLayout

PLACEHOLDER_TOKEN = "<unk>"
# A packed frame shares the placeholders of the first frame in its group, and has no text.
PACKED_FRAME_TEXT = ""


@dataclass(frozen=True)
class VideoLayout(PlaceholderLayout):
    """The layout of a video, whose frames get image ids only if `use_image_id` is true."""


def build_placeholder_text(grid: Grid) -> str:
    columns, rows = grid
    tile_row = f"<slice>{PLACEHOLDER_TOKEN}</slice>" * columns
    return f"<image>{PLACEHOLDER_TOKEN}</image>" + "\n".join([tile_row] * rows)


def insert_placeholder_texts(prompt: str, placeholders: Sequence[tuple[str, bool]]) -> str:
    """Replace the n-th `PLACEHOLDER_TOKEN` in `prompt` with the text of the n-th image.

    `placeholders` holds a (placeholder_text, use_image_id) pair for each image.
    """
    *prefixes, suffix = prompt.split(PLACEHOLDER_TOKEN)
    segments = []
    # If the chat template omitted an image, `expand_placeholders` reports the mismatch.
    for image_id, (prefix, placeholder) in enumerate(zip(prefixes, placeholders, strict=False)):
        text, use_image_id = placeholder
        if text == PACKED_FRAME_TEXT:
            segments.append(prefix.strip())
        else:
            segments += [prefix, f"<image_id>{image_id}</image_id>" if use_image_id else "", text]
    return "".join(segments) + suffix
