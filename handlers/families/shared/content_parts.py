"""Chat template input in which the content of each message is a list of typed parts."""

from collections.abc import Sequence
from typing import Any

from handlers.processing.multimodal import ProcessedMessage


def build_chat_messages(messages: Sequence[ProcessedMessage]) -> list[dict[str, Any]]:
    """Convert `messages` to content parts, with one image part per image or video frame.

    An empty message gets an empty text part, because some templates index `content[0]`.
    """
    chat_messages = []
    for message in messages:
        content = []
        for part in message.parts or ("",):
            if isinstance(part, str):
                content.append({"type": "text", "text": part})
            else:
                content += [{"type": "image"}] * len(part.layout.placeholder_texts)
        chat_messages.append({"role": message.role, "content": content})
    return chat_messages
