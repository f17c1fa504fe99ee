"""multi_token's request body: messages with placeholders in their text, and a media list."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from PIL import Image

from handlers.errors import RequestError
from handlers.families.multi_token.modalities import MEDIA_KEYS, ModalityConfig
from handlers.families.shared.field_paths import rename_sources
from handlers.request import Request
from handlers.request.values import make_type_error

RequestParser = Callable[[Mapping[str, Any]], Request]


def parse_body(
    body: Mapping[str, Any], config: ModalityConfig, parse_standard_body: RequestParser
) -> Request:
    """Convert multi_token's body to content parts and parse it. Other bodies are parsed as is."""
    if not isinstance(body, Mapping) or not isinstance(body.get("messages"), list | tuple):
        return parse_standard_body(body)
    other_fields = {key: value for key, value in body.items() if key not in MEDIA_KEYS}
    if all(body.get(key) is None for key in MEDIA_KEYS):
        # This may be an OpenAI chat body, in which a placeholder is ordinary text.
        request = parse_standard_body(other_fields)
        is_text_only = all(isinstance(message.get("content"), str) for message in body["messages"])
        return _mark_family_specific(request) if is_text_only and "model" not in body else request

    items = _parse_media_list(body, config)
    texts = [
        _get_message_text(message, f"messages[{index}]", config)
        for index, message in enumerate(body["messages"])
    ]
    num_placeholders = sum(text.count(config.placeholder_text) for text in texts)
    if num_placeholders != len(items):
        raise RequestError(
            f"{config.body_key}: has length {len(items)}, but the messages contain "
            f"{num_placeholders} {config.placeholder_text}; use one placeholder per item"
        )
    remaining_items = iter(items)
    messages = []
    for message, text in zip(body["messages"], texts, strict=True):
        first_segment, *segments = text.split(config.placeholder_text)
        content: list[Any] = [first_segment]
        for segment in segments:
            content += [{"type": config.modality, config.modality: next(remaining_items)}, segment]
        messages.append({**message, "content": content})
    request = parse_standard_body(other_fields | {"messages": messages})
    field_paths = (f"{config.body_key}[{index}]" for index in range(len(items)))
    return _mark_family_specific(rename_sources(request, field_paths))


def _mark_family_specific(request: Request) -> Request:
    if request.input_format != "messages":
        return request
    return replace(request, input_format="family_specific")


def _parse_media_list(body: Mapping[str, Any], config: ModalityConfig) -> list[Any]:
    for key in MEDIA_KEYS:
        if key != config.body_key and body.get(key) not in (None, []):
            raise RequestError(f"{key}: not supported by this model; use `{config.body_key}`")
    media_list = body.get(config.body_key)
    if not isinstance(media_list, list | tuple | None):
        raise make_type_error(media_list, config.body_key, "a list")
    item_types = {"document": str, "image": str | bytes | Image.Image}
    item_type = item_types.get(config.modality, str | bytes)
    items = []
    for index, item in enumerate(media_list or ()):
        if config.modality == "audio" and isinstance(item, Mapping) and item.keys() == {"path"}:
            item = item["path"]
        if not isinstance(item, item_type):
            expected = "a string" if config.modality == "document" else "a URL or base64"
            raise make_type_error(item, f"{config.body_key}[{index}]", expected)
        items.append(item)
    return items


def _get_message_text(message: Any, field_path: str, config: ModalityConfig) -> str:
    if not isinstance(message, Mapping):
        raise make_type_error(message, field_path, "an object")
    content = message.get("content")
    if content is None and message.get("role") == "assistant":
        return ""
    if not isinstance(content, str):
        expected = f"a string when `{config.body_key}` is set"
        raise make_type_error(content, f"{field_path}.content", expected)
    return content
