"""Normalizes every variant of TGI's `grammar` and OpenAI's `response_format` to a `Grammar`."""

from collections.abc import Mapping
from typing import Any

from handlers.errors import RequestError
from handlers.media.limits import make_limit_error
from handlers.request.json_parser import parse_json
from handlers.request.parameters import Grammar
from handlers.request.values import (
    check_keys,
    check_object,
    check_text,
    suggest_name,
    write_json,
)
from handlers.settings import Settings

GRAMMAR_TYPES = ("text", "json", "json_object", "json_schema", "regex")
GRAMMAR_KEYS = frozenset({"type", "value", "json_schema", "schema"})
WRAPPER_KEYS = frozenset({"name", "description", "strict", "schema"})


def parse_grammar(raw_grammar: Any, name: str, settings: Settings) -> Grammar | None:
    """Parse the value of parameter `name`. Return None for type "text", which is unconstrained."""
    raw_grammar = check_object(raw_grammar, name)
    check_keys(raw_grammar, GRAMMAR_KEYS, name)
    grammar_type = raw_grammar.get("type")
    if not isinstance(grammar_type, str) or grammar_type not in GRAMMAR_TYPES:
        suggestion = suggest_name(grammar_type, GRAMMAR_TYPES)
        raise RequestError(f"{name}.type: missing or unknown; {suggestion}")
    keys = [key for key in ("value", "json_schema", "schema") if raw_grammar.get(key) is not None]
    if len(keys) > (grammar_type != "text"):
        raise RequestError(f"{name}.{keys[-1]}: would be ignored; omit it")
    if grammar_type == "text":
        return None
    if not keys:
        if grammar_type in ("json", "json_object"):
            return Grammar(type="json", value={"type": "object"}, field=name)
        raise RequestError(f"{name}: type {grammar_type} requires a schema or pattern in `value`")

    value, field = raw_grammar[keys[0]], f"{name}.{keys[0]}"
    if grammar_type == "regex":
        return Grammar(type="regex", value=_check_size(value, field, settings), field=name)
    if not isinstance(value, str):
        value = write_json(value, field)  # the round trip copies it and applies the JSON limits
    schema = check_object(parse_json(_check_size(value, field, settings), field, settings), field)
    check_text(write_json(schema, field), field)  # JSON text may encode NaN or a lone surrogate
    return Grammar(type="json", value=dict(_unwrap_schema(schema, field)), field=name)


def _check_size(value: Any, field: str, settings: Settings) -> str:
    text = check_text(value, field)
    if (num_bytes := len(text.encode())) > settings.max_grammar_bytes:
        raise make_limit_error(field, f"{num_bytes:,} bytes", settings, "max_grammar_bytes")
    return text


def _unwrap_schema(schema: Mapping[str, Any], field: str) -> Mapping[str, Any]:
    """Remove OpenAI's `{name, schema}` wrapper, which as a schema would accept any value."""
    if schema.keys() <= WRAPPER_KEYS and schema.keys() & {"name", "schema"}:
        return check_object(schema.get("schema"), f"{field}.schema")
    return schema
