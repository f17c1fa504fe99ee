"""Merges the family's defaults, the deployment's defaults and the request's parameters."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from handlers.errors import RequestError
from handlers.media.limits import make_limit_error
from handlers.request.names import ALIASES, RawParameters, normalize_parameters
from handlers.request.parameters import (
    CONSTRAINT_PARAMETERS,
    NonNegativeInt32,
    Parameters,
    PositiveInt32,
    Temperature,
)
from handlers.request.values import sanitize_key, suggest_name
from handlers.settings import Settings

DefaultsFactory = Callable[[Mapping[str, Any]], dict[str, Any]]
ModelT = TypeVar("ModelT", bound=BaseModel)

SAMPLING_PARAMETERS = ("temperature", "top_k", "top_p", "min_p", "typical_p", "best_of")
PENALTY_PARAMETERS = (
    "repetition_penalty",
    "frequency_penalty",
    "presence_penalty",
    "no_repeat_ngram_size",
)
INCOMPATIBLE_WITH_CHOICES = ("stop", "n", "best_of", "num_beams", "min_new_tokens")
VOCAB_LIST_MAX_NEW_TOKENS = 30
VOCAB_LIST_RAW_PROMPT_DEFAULTS = {"return_full_text": True, "no_repeat_ngram_size": 3}
NUMBER_LIMITS = {
    "n": "max_beams",
    "best_of": "max_beams",
    "num_beams": "max_beams",
    "num_frames": "max_video_frames",
}
TYPE_ERROR_MESSAGES = {"tuple_type": "expected a list", "dict_type": "expected an object"}


class _DecodingOverrides(BaseModel):
    """The parameters that determine which lower-priority defaults still apply."""

    model_config = ConfigDict(allow_inf_nan=False)

    do_sample: bool | None = None
    temperature: Temperature | None = None
    num_beams: PositiveInt32 | None = None
    max_new_tokens: PositiveInt32 | None = None
    min_new_tokens: NonNegativeInt32 | None = None


def resolve_parameters(
    request: RawParameters,
    parameters_class: type[Parameters],
    get_defaults: DefaultsFactory,
    settings: Settings,
    *,
    only_raw_prompts: bool,
) -> Parameters:
    deployment = normalize_parameters(settings, settings.default_parameters)
    explicit_values = deployment.values | request.values
    values: dict[str, Any] = {}
    for layer in (RawParameters(get_defaults(explicit_values)), deployment, request):
        if layer.values:
            values = _merge_parameters(values, layer)
    if "vocab_list" in values:
        if not explicit_values.keys() & {"max_new_tokens", "max_length"}:
            values["max_new_tokens"] = max(
                VOCAB_LIST_MAX_NEW_TOKENS, values.get("min_new_tokens", 0)
            )
        if only_raw_prompts:
            values = VOCAB_LIST_RAW_PROMPT_DEFAULTS | values
    if values.keys() & CONSTRAINT_PARAMETERS:
        values.setdefault("enable_thinking", False)
    parameters = validate_parameters(
        parameters_class, RawParameters(values, request.original_names)
    )
    _check_limits(parameters, request, settings)
    _check_combination(parameters, request)
    return parameters


def validate_parameters(model: type[ModelT], raw: RawParameters) -> ModelT:
    """Validate `raw`. Raise pydantic's first error as a `RequestError`, under the original name."""
    try:
        return model.model_validate(raw.values)
    except ValidationError as error:
        first_error = error.errors(include_url=False, include_input=False)[0]
    name, *path = first_error["loc"] or ("parameters",)
    field = raw.get_original_name(str(name))
    if first_error["type"] == "extra_forbidden" and not path:
        known_names = [*model.model_fields, *ALIASES]
        raise RequestError(
            f"{field}: unknown parameter; {suggest_name(name, known_names)}", "parameters"
        )
    parameter_name = field  # the rest of the path may contain the client's keys
    for segment in path:
        if segment != "[key]":
            field += f"[{segment}]" if isinstance(segment, int) else f".{sanitize_key(segment)}"
    if first_error["type"] == "too_short" and not first_error["ctx"]["actual_length"]:
        raise RequestError(f"{field}: the list is empty; send at least one entry, or omit it")
    cause = TYPE_ERROR_MESSAGES.get(first_error["type"]) or first_error["msg"]
    cause = cause.removeprefix("Value error, ").removeprefix("Input ")
    raise RequestError(f"{field}: {cause[0].lower()}{cause[1:]}", parameter_name)


def _merge_parameters(base_values: dict[str, Any], layer: RawParameters) -> dict[str, Any]:
    """Override `base_values` with `layer`, and drop the base values that conflict with it."""
    overrides, values = validate_parameters(_DecodingOverrides, layer), dict(layer.values)
    values |= overrides.model_dump(exclude_none=True)
    dropped_names: list[str] = []
    if overrides.do_sample is False or overrides.temperature == 0:
        values["do_sample"] = False
        dropped_names += SAMPLING_PARAMETERS + PENALTY_PARAMETERS
    elif overrides.do_sample or overrides.temperature:
        values["do_sample"] = True
        dropped_names += ["num_beams"] + ["temperature"] * (base_values.get("temperature") == 0)
    elif (overrides.num_beams or 1) > 1:
        values["do_sample"] = False
        dropped_names += SAMPLING_PARAMETERS
    if "max_length" in values:
        dropped_names.append("max_new_tokens")
    elif (overrides.min_new_tokens or 0) > (base_values.get("max_new_tokens") or float("inf")):
        values.setdefault("max_new_tokens", overrides.min_new_tokens)
    if overrides.max_new_tokens and overrides.max_new_tokens < base_values.get("min_new_tokens", 0):
        values.setdefault("min_new_tokens", overrides.max_new_tokens)
    if values.keys() & CONSTRAINT_PARAMETERS:
        dropped_names += [*CONSTRAINT_PARAMETERS, "enable_thinking"]
    if "choices" in values:
        dropped_names += INCOMPATIBLE_WITH_CHOICES
    kept_values = {name: value for name, value in base_values.items() if name not in dropped_names}
    return kept_values | values


def _check_limits(parameters: Parameters, request: RawParameters, settings: Settings) -> None:
    for name, setting in NUMBER_LIMITS.items():
        value = getattr(parameters, name)
        if name in request.values and value > getattr(settings, setting):
            raise make_limit_error(
                request.get_original_name(name), f"the value is {value:,}", settings, setting
            )


def _check_combination(parameters: Parameters, request: RawParameters) -> None:
    def make_error(name: str, cause: str) -> RequestError:
        return RequestError(f"{request.get_original_name(name)}: {cause}")

    constraints = [
        request.get_original_name(name)
        for name in CONSTRAINT_PARAMETERS
        if getattr(parameters, name) is not None
    ]
    if len(constraints) > 1:
        raise make_error(
            constraints[1], f"cannot be combined with `{constraints[0]}`; send one constraint"
        )
    if constraints and parameters.enable_thinking:
        raise make_error(
            "enable_thinking", f"cannot be combined with `{constraints[0]}`; send one of them"
        )
    if parameters.choices is not None:
        for name in INCOMPATIBLE_WITH_CHOICES:
            if getattr(parameters, name) != Parameters.model_fields[name].default:
                raise make_error(name, f"`{constraints[0]}` are scored, not generated; omit it")
    if parameters.num_beams > 1:
        if parameters.do_sample:
            raise make_error(
                "num_beams", "beam search cannot sample; set do_sample=false or num_beams=1"
            )
        if parameters.n > parameters.num_beams:
            raise make_error(
                "n",
                f"{parameters.n} exceeds num_beams={parameters.num_beams}; increase `num_beams`",
            )
    if parameters.best_of > 1:
        if not parameters.do_sample:
            raise make_error("best_of", "requires sampling; set do_sample=true, or omit it")
        if parameters.best_of < parameters.n:
            raise make_error(
                "best_of", f"{parameters.best_of} is less than n={parameters.n}; increase it"
            )
    min_new_tokens, max_new_tokens = parameters.min_new_tokens, parameters.max_new_tokens
    if max_new_tokens is not None and min_new_tokens > max_new_tokens:
        raise make_error(
            "min_new_tokens",
            f"{min_new_tokens} exceeds max_new_tokens={max_new_tokens}; decrease it",
        )
