"""Sandboxed Jinja chat templates, with the globals, filters and tags that transformers adds."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from handlers.checkpoint.files import Checkpoint
from handlers.errors import CheckpointError, RequestError

MAX_REASON_CHARS = 200


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(
            named_tokens,
            tools=None,
            documents=None,
            raise_exception=_raise_request_error,
            strftime_now=lambda date_format: datetime.now().strftime(date_format),
        )
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise CheckpointError(f"the chat template is not valid Jinja: {error}") from error

    def render(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> str:
        try:
            return self._template.render(messages=list(messages), **variables)
        except (jinja2.TemplateError, TypeError, LookupError) as error:
            raise RequestError(
                "inputs: this model's chat template cannot render these messages; send "
                "alternating user and assistant messages, starting with a user message"
            ) from error

    def detect_completion_prefix(self) -> str:
        """Return " " if the template puts a space after the generation prompt, else ""."""
        for content in ("Hi", [{"type": "text", "text": "Hi"}]):
            messages = [{"role": role, "content": content} for role in ("user", "assistant")]
            try:
                prompt = self.render(messages[:1], add_generation_prompt=True)
                full_text = self.render(messages, add_generation_prompt=False)
            except RequestError:
                continue
            if full_text.startswith(prompt + " Hi"):
                return " "
        return ""


def load_template(checkpoint: Checkpoint, named_tokens: Mapping[str, str]) -> ChatTemplate | None:
    source: Any
    if path := checkpoint.find_file("chat_template.jinja"):
        source = path.read_text(encoding="utf-8")
    else:
        config = checkpoint.read_json("chat_template.json") or checkpoint.read_json(
            "tokenizer_config.json"
        )
        source = config.get("chat_template")
    if isinstance(source, list):
        source = {entry["name"]: entry["template"] for entry in source}.get("default")
    return ChatTemplate(source, named_tokens) if source else None


class _GenerationTag(Extension):
    """`{% generation %}` marks assistant text for training. It renders its body unchanged."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's built-in `tojson` filter escapes HTML characters.
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_request_error(reason: str) -> NoReturn:
    raise RequestError(
        f"inputs: this model's chat template rejected the messages: {reason[:MAX_REASON_CHARS]}"
    )
