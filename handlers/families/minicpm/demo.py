"""The wire format of the reference demo server: JSON-encoded strings, and content in `pairs`."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from PIL import Image

from handlers.errors import RequestError
from handlers.request import parse_json
from handlers.request.values import check_object, make_type_error
from handlers.settings import Settings

DEMO_KEYS = ("image", "question", "params", "temporal_ids", "session_id")
ROLES = ("system", "user", "assistant")
MAX_EMPTY_IMAGE_LENGTH = 10  # the demo server treats an `image` string up to this length as absent

_MESSAGE_LIST_PREFIX = re.compile(r"\s*\[\s*[{\]]")


def is_demo_body(body: Any) -> bool:
    payload = body.get("inputs", body) if isinstance(body, Mapping) else None
    if not isinstance(payload, Mapping) or "question" not in payload:
        return False
    # The Hub client's visual question answering body also has `image` and `question`.
    return "params" in payload or "session_id" in payload or _is_message_list(payload["question"])


def convert_body(body: Mapping[str, Any], settings: Settings) -> tuple[dict[str, Any], list[str]]:
    """Return the equivalent standard body, and the field path of each image in `body`."""
    inputs = check_object(body, "body").get("inputs")
    payload, prefix = (inputs, "inputs.") if isinstance(inputs, Mapping) else (body, "")

    def decode_field(key: str) -> Any:
        value = payload.get(key)
        if not isinstance(value, str):
            return value
        return parse_json(value, prefix + key, settings) if value.strip() else None

    question = payload.get("question")
    if isinstance(question, str) and not _is_message_list(question):
        question = [{"role": "user", "content": question}] if question.strip() else None
    else:
        question = decode_field("question")
    image_field_paths: list[str] = []
    messages = list(_convert_messages(question, payload.get("image"), prefix, image_field_paths))
    if not any(message["content"] for message in messages):
        raise RequestError(f"{prefix}question: all messages are empty; send text or an image")

    params = check_object(decode_field("params") or {}, f"{prefix}params")
    # The demo client sends `stream` in `params`, but the route determines whether to stream.
    parameters = {name: value for name, value in params.items() if name != "stream"}
    if temporal_ids := decode_field("temporal_ids"):
        parameters["temporal_ids"] = temporal_ids
    other_fields = {
        key: value for key, value in {**body, **payload}.items() if key not in DEMO_KEYS
    }
    parameters |= check_object(other_fields.get("parameters") or {}, "parameters")
    return other_fields | {"inputs": messages, "parameters": parameters}, image_field_paths


class ReasoningFormatter:
    """Wraps the reasoning in <think> tags again, as the demo client expects."""

    def __init__(self) -> None:
        self._in_reasoning = False

    def format_delta(self, reasoning: str, text: str) -> str:
        start_tag = "<think>\n" if reasoning and not self._in_reasoning else ""
        self._in_reasoning |= bool(reasoning)
        end_tag = "\n</think>\n\n" if text and self._in_reasoning else ""
        self._in_reasoning &= not text
        return start_tag + reasoning + end_tag + text


def _is_message_list(question: Any) -> bool:
    if isinstance(question, str):
        return bool(_MESSAGE_LIST_PREFIX.match(question))
    return isinstance(question, list)


def _convert_messages(
    question: Any, image: Any, prefix: str, image_field_paths: list[str]
) -> Iterator[dict[str, Any]]:
    """Yield standard messages, with `image` prepended to the first user message.

    Appends the field path of each image to `image_field_paths`.
    """
    if not isinstance(question, list) or not question:
        raise RequestError(
            f"{prefix}question: must be a non-empty list of messages, or a JSON string of one"
        )
    if isinstance(image, str) and len(image) <= MAX_EMPTY_IMAGE_LENGTH:
        image = None
    for message_index, message in enumerate(question):
        message_path = f"{prefix}question[{message_index}]"
        if not isinstance(message, Mapping) or message.get("role") not in ROLES:
            raise RequestError(
                f"{message_path}: must have `contents` and a `role`: {', '.join(ROLES)}"
            )
        content = []
        if image is not None and message["role"] == "user":
            content.append(_make_image_part(image, f"{prefix}image"))
            image_field_paths.append(f"{prefix}image")
            image = None
        key = "contents" if "contents" in message else "content"
        parts = message.get(key) or []
        for part_index, part in enumerate(parts if isinstance(parts, list) else [parts]):
            part_path = f"{message_path}.{key}[{part_index}]"
            content.append(_convert_part(part, part_path))
            if content[-1]["type"] == "image":
                image_field_paths.append(f"{part_path}.pairs")
        yield {"role": message["role"], "content": content}
    if image is not None:
        raise RequestError(f"{prefix}image: requires a user message in `question`")


def _convert_part(part: Any, field_path: str) -> dict[str, Any]:
    match part:
        case str(text) | {"type": "text", "pairs": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "image", "pairs": data}:
            return _make_image_part(data, f"{field_path}.pairs")
    raise RequestError(
        f'{field_path}: must be a string, or {{"type": "text" or "image", "pairs": text or base64}}'
    )


def _make_image_part(data: Any, field_path: str) -> dict[str, Any]:
    if not isinstance(data, str | bytes | Image.Image):
        raise make_type_error(data, field_path, "a base64-encoded image")
    return {"type": "image", "image": data}
