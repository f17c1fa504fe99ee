"""Normalizes client parameter names to their canonical names."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from handlers.errors import RequestError
from handlers.media.limits import make_limit_error
from handlers.request.grammar import parse_grammar
from handlers.request.parameters import Parameters
from handlers.request.values import check_object, check_text, sanitize_key
from handlers.settings import Settings

ALIASES = {
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "stop_sequences": "stop",
    "num_return_sequences": "n",
    "logprobs": "details",
    "top_logprobs": "top_n_tokens",
    "response_format": "grammar",
    "candidate_labels": "choices",
}
# Nested parameter objects that the Hub's pipelines and vLLM use.
NESTED_PARAMETER_KEYS = ("generate_kwargs", "generation_parameters", "chat_template_kwargs")
# Parameters that do not affect the completion.
IGNORED_PARAMETERS = frozenset(
    {"model", "user", "stream_options", "metadata", "service_tier", "safety_identifier"}
    | {"prompt_cache_key", "parallel_tool_calls", "use_cache", "options"}
)
FALSE_VALUES = (False, "false", "False")
TOOLS_SUGGESTION = "for structured output, use `response_format`"
# Unsupported parameter -> (accepted no-op values, suggested alternative).
UNSUPPORTED_PARAMETERS: dict[str, tuple[tuple[Any, ...], str]] = {
    "tools": (([],), TOOLS_SUGGESTION),
    "functions": (([],), TOOLS_SUGGESTION),
    "tool_choice": (("none", "auto"), TOOLS_SUGGESTION),
    "function_call": (("none", "auto"), TOOLS_SUGGESTION),
    "tool_prompt": (("",), TOOLS_SUGGESTION),
    "multi_label": (FALSE_VALUES, 'classify each label separately with `choices: ["yes", "no"]`'),
    "adapter_id": (("",), "deploy the adapter as the model"),
    "reasoning_effort": ((), "use `enable_thinking`"),
    "echo": (FALSE_VALUES, "use `return_full_text`"),
    "modalities": ((["text"],), "omit it"),
    "num_beam_groups": ((1, "1"), "omit it"),
} | dict.fromkeys(
    ("watermark", "decoder_input_details", "early_stopping", "store"), (FALSE_VALUES, "omit it")
)
LIST_LIMITS = {
    "stop": "max_stop_strings",
    "choices": "max_choices",
    "vocab_list": "max_vocab_words",
    "allowed_token_ids": "max_vocab_words",
    "logit_bias": "max_vocab_words",
}
MAX_PARAMETER_KEYS = 256


@dataclass
class RawParameters:
    """Unvalidated parameter values under their canonical names."""

    values: dict[str, Any] = field(default_factory=dict)
    original_names: dict[str, str] = field(default_factory=dict)  # the names the client sent

    def get_original_name(self, name: str) -> str:
        return self.original_names.get(name, name)


def normalize_parameters(settings: Settings, *levels: Mapping[Any, Any]) -> RawParameters:
    """Merge `levels`; a later level overrides an earlier one. A null value counts as unset."""
    raw = RawParameters()
    for level in levels:
        for nested_key in NESTED_PARAMETER_KEYS:
            if level.get(nested_key) is not None:
                _merge_level(check_object(level[nested_key], nested_key), raw, settings)
        _merge_level(level, raw, settings)
    return raw


def _merge_level(level: Mapping[Any, Any], raw: RawParameters, settings: Settings) -> None:
    if len(level) > MAX_PARAMETER_KEYS:
        raise RequestError(
            f"parameters: {len(level):,} keys, but the limit is {MAX_PARAMETER_KEYS}"
        )
    seen_names = set()
    for key, value in level.items():
        if value is None or key in IGNORED_PARAMETERS or key in NESTED_PARAMETER_KEYS:
            continue
        if key in UNSUPPORTED_PARAMETERS:
            no_op_values, suggestion = UNSUPPORTED_PARAMETERS[key]
            if value not in no_op_values:
                raise RequestError(f"{key}: not supported; {suggestion}")
            continue
        key = sanitize_key(key)
        name = ALIASES.get(key, key)
        try:
            value = _normalize_value(name, key, value, settings)
            if name in seen_names and value != raw.values[name]:
                raise RequestError(
                    f"{key}: conflicts with `{raw.get_original_name(name)}`; send one of them"
                )
        except RequestError as error:
            if name not in Parameters.model_fields:  # `key` may be the client's own text
                error.field = "parameters"
            raise
        if value is not None:
            seen_names.add(name)
            raw.values[name], raw.original_names[name] = value, key


def _normalize_value(name: str, key: str, value: Any, settings: Settings) -> Any:
    if name == "grammar":
        return parse_grammar(value, key, settings)
    if isinstance(value, str):
        _check_texts([value], key, settings)
        if name == "stop":
            return [value]
        if key == "candidate_labels":  # comma-separated in Hub widgets and query strings
            value = [label.strip() for label in value.split(",")]
    if name in LIST_LIMITS and isinstance(value, list | tuple | dict):
        if len(value) > getattr(settings, LIST_LIMITS[name]):
            raise make_limit_error(key, f"{len(value):,} entries", settings, LIST_LIMITS[name])
        _check_texts([entry for entry in value if isinstance(entry, str)], key, settings)
    return value


def _check_texts(texts: list[str], key: str, settings: Settings) -> None:
    if (num_chars := sum(map(len, texts))) > settings.max_text_chars:
        raise make_limit_error(key, f"{num_chars:,} characters", settings, "max_text_chars")
    check_text("".join(texts), key)
