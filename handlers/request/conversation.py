"""The typed, validated, protocol-independent representation of a request."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, Self

from handlers.media import MediaSource
from handlers.request.parameters import Parameters

Role = Literal["system", "user", "assistant", "tool"]
# The input format determines the response format: one string, one list of messages, a batch,
# an image, a question about an image, zero-shot labels, or a family-specific body.
InputFormat = Literal[
    "string", "messages", "batch", "image", "question", "labels", "family_specific"
]


@dataclass(frozen=True)
class Message:
    role: Role
    parts: tuple[str | MediaSource, ...]


# A string is a raw prompt; messages are rendered with the chat template.
Conversation = str | tuple[Message, ...]


@dataclass(frozen=True)
class Request:
    conversations: tuple[Conversation, ...]
    parameters: Parameters
    input_format: InputFormat
    stream: bool = False

    @property
    def media_sources(self) -> list[MediaSource]:
        chats = (chat for chat in self.conversations if not isinstance(chat, str))
        parts = (part for chat in chats for message in chat for part in message.parts)
        return [part for part in parts if not isinstance(part, str)]

    def map_sources(self, function: Callable[[MediaSource], MediaSource]) -> Self:
        """Return a copy in which `function` has replaced each media source, in order."""

        def map_message(message: Message) -> Message:
            parts = (part if isinstance(part, str) else function(part) for part in message.parts)
            return Message(message.role, tuple(parts))

        conversations = (
            chat if isinstance(chat, str) else tuple(map(map_message, chat))
            for chat in self.conversations
        )
        return replace(self, conversations=tuple(conversations))
