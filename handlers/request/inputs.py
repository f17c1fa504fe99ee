"""Parses every supported format of `inputs` into conversations."""

import json
from collections.abc import Mapping
from typing import Any

from PIL import Image

from handlers.errors import RequestError
from handlers.media import MediaSource, Modality, is_encoded_image
from handlers.media.limits import make_limit_error
from handlers.request.conversation import Conversation, InputFormat, Message, Role
from handlers.request.values import (
    check_keys,
    check_object,
    check_text,
    make_type_error,
    suggest_name,
    write_json,
)
from handlers.settings import Settings

CAPTION_QUESTION = "Describe this image."

ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}
MESSAGE_KEYS = frozenset({"role", "content", "name", "id", "tool_call_id", "cache_control"})
IMAGE_PROMPT_KEYS = frozenset({"image", "text", "question"})
MEDIA_PART_MODALITIES: dict[str, Modality] = {
    "image_url": "image",
    "image": "image",
    "video_url": "video",
    "video": "video",
    "audio_url": "audio",
    "input_audio": "audio",
    "audio": "audio",
}
BINARY_TYPES = (bytes, bytearray, memoryview)
LIST_TYPES = (list, tuple)


class InputParser:
    """Parses the inputs of one request and enforces the limits on their total size."""

    def __init__(self, settings: Settings, default_question: str = CAPTION_QUESTION) -> None:
        self._settings = settings
        self._default_question = default_question  # used for an image without text
        self._num_chars = self._num_media_items = 0

    def parse_inputs(self, inputs: Any, field: str) -> tuple[tuple[Conversation, ...], InputFormat]:
        if not isinstance(inputs, LIST_TYPES) or _is_message_list(inputs):
            conversation, input_format = self._parse_conversation(inputs, field)
            return (conversation,), input_format
        if len(inputs) > self._settings.max_batch_size:
            actual = f"a batch of {len(inputs):,}"
            raise make_limit_error(field, actual, self._settings, "max_batch_size")
        batch = (
            self._parse_conversation(value, f"{field}[{index}]")[0]
            for index, value in enumerate(inputs)
        )
        return tuple(batch), "batch"

    def parse_messages(self, messages: Any, field: str) -> tuple[Message, ...]:
        if not isinstance(messages, LIST_TYPES):
            raise make_type_error(messages, field, "a list of messages")
        parsed = tuple(
            self._parse_message(message, f"{field}[{index}]")
            for index, message in enumerate(messages)
        )
        if not any(part for message in parsed for part in message.parts):
            raise RequestError(f"{field}: empty; send a message with some text or media")
        return parsed

    def parse_image_prompt(
        self, image: Any, field: str, text: Any, text_field: str
    ) -> tuple[Message, ...]:
        source = self._parse_source("image", image, field)
        question = "" if text is None else self.parse_text(text, text_field)
        return (Message("user", (source, question or self._default_question)),)

    def parse_text(self, value: Any, field: str) -> str:
        if isinstance(value, str):
            self._count_chars(len(value), field)
        return check_text(value, field)

    def _count_chars(self, num_chars: int, field: str) -> None:
        self._num_chars += max(num_chars, 1)  # also limits the number of empty parts
        if self._num_chars > self._settings.max_text_chars:
            actual = f"the request's text reaches {self._num_chars:,} characters"
            raise make_limit_error(field, actual, self._settings, "max_text_chars")

    def _parse_conversation(self, value: Any, field: str) -> tuple[Conversation, InputFormat]:
        if isinstance(value, str) and not is_encoded_image(value):
            if not value:
                raise RequestError(f"{field}: the string is empty; send some text")
            return self.parse_text(value, field), "string"
        if isinstance(value, (str, Image.Image, *BINARY_TYPES)):
            return self.parse_image_prompt(value, field, None, field), "image"
        if isinstance(value, LIST_TYPES):
            return self.parse_messages(value, field), "messages"
        if not isinstance(value, Mapping):
            raise make_type_error(value, field, "a string, a list of messages or an image")
        if _is_message_list([value]):
            raise RequestError(f"{field}: a message must be in a list; wrap it in [ ]")
        if "messages" in value:
            check_keys(value, frozenset({"messages"}), field)
            return self.parse_messages(value["messages"], f"{field}.messages"), "messages"
        check_keys(value, IMAGE_PROMPT_KEYS, field)
        has_question = value.get("question") is not None
        if has_question and value.get("text") is not None:
            raise RequestError(f"{field}: has both `text` and `question`; send one")
        key = "question" if has_question else "text"
        chat = self.parse_image_prompt(
            value.get("image"), f"{field}.image", value.get(key), f"{field}.{key}"
        )
        return chat, "question" if has_question else "image"

    def _parse_message(self, value: Any, field: str) -> Message:
        message = check_object(value, field)
        raw_role, content = message.get("role"), message.get("content")
        if not isinstance(raw_role, str) or raw_role not in ROLES:
            raise RequestError(f"{field}.role: missing or unknown; {suggest_name(raw_role, ROLES)}")
        role = ROLES[raw_role]
        # Clients send assistant messages back as history, including all their response fields.
        if role != "assistant":
            check_keys(message, MESSAGE_KEYS, field)
        self._count_chars(len(role), field)  # the chat template renders the role too
        parts: list[str | MediaSource]
        if isinstance(content, LIST_TYPES):
            parts = [
                self._parse_part(part, f"{field}.content[{index}]")
                for index, part in enumerate(content)
            ]
        elif isinstance(content, str):
            parts = [self.parse_text(content, f"{field}.content")]
        elif content is None and role in ("assistant", "tool"):
            parts = []
        else:
            raise make_type_error(content, f"{field}.content", "a string or a list of parts")
        if calls := self._render_tool_calls(message, f"{field}.tool_calls"):
            parts.append(f"\n{calls}" if any(parts) else calls)
        return Message(role, tuple(parts) or ("",))

    def _render_tool_calls(self, message: Mapping[str, Any], field: str) -> str:
        """Render tool calls as JSON lines, which give context to the tool results after them."""
        calls, legacy_call = message.get("tool_calls"), message.get("function_call")
        if calls is None:
            calls = [] if legacy_call is None else [{"function": legacy_call}]
        if not isinstance(calls, LIST_TYPES):
            raise make_type_error(calls, field, "a list")
        lines = []
        for index, call in enumerate(calls):
            field_path = f"{field}[{index}].function"
            function = check_object(
                check_object(call, f"{field}[{index}]").get("function"), field_path
            )
            name = json.dumps(
                check_text(function.get("name"), f"{field_path}.name"), ensure_ascii=False
            )
            arguments = function.get("arguments") or "{}"
            if not isinstance(arguments, str):
                arguments = write_json(arguments, f"{field_path}.arguments")
            lines.append(
                self.parse_text(f'{{"name": {name}, "arguments": {arguments}}}', field_path)
            )
        return "\n".join(lines)

    def _parse_part(self, value: Any, field: str) -> str | MediaSource:
        if isinstance(value, str):
            return self.parse_text(value, field)
        if isinstance(value, Image.Image):
            return self._parse_source("image", value, field)
        part = check_object(value, field)
        part_type = part.get("type")
        if part_type == "text":
            return self.parse_text(part.get("text"), f"{field}.text")
        if part_type == "document":
            field = f"{field}.document"
            return self._parse_source(
                "document", self.parse_text(part.get("document"), field), field
            )
        if not isinstance(part_type, str) or part_type not in MEDIA_PART_MODALITIES:
            suggestion = suggest_name(part_type, ["text", "document", *MEDIA_PART_MODALITIES])
            raise RequestError(f"{field}.type: missing or unknown; {suggestion}")
        # In transformers' chat format, the data is under "url".
        key = "url" if part_type not in part and "url" in part else part_type
        data, field = part.get(key), f"{field}.{key}"
        if isinstance(data, Mapping):
            key = "data" if part_type == "input_audio" else "url"
            data, field = data.get(key), f"{field}.{key}"
        return self._parse_source(MEDIA_PART_MODALITIES[part_type], data, field)

    def _parse_source(self, modality: Modality, data: Any, field: str) -> MediaSource:
        if isinstance(data, BINARY_TYPES):
            data = bytes(data)
        elif not isinstance(data, str) and not (
            modality == "image" and isinstance(data, Image.Image)
        ):
            raise make_type_error(data, field, f"the {modality} as a URL or base64")
        self._num_media_items += 1
        if self._num_media_items > self._settings.max_media_items:
            actual = f"this is media item {self._num_media_items:,} of the request"
            raise make_limit_error(field, actual, self._settings, "max_media_items")
        return MediaSource(modality, data, field)


def _is_message_list(values: Any) -> bool:
    """Return whether the list `values` is one conversation rather than a batch."""
    if not values:
        return True
    return isinstance(values[0], Mapping) and ("role" in values[0] or "content" in values[0])
