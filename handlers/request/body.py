"""Parses a TGI, OpenAI or Hub client request body into a `Request`."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from handlers.errors import RequestError
from handlers.media import is_encoded_image
from handlers.request.conversation import Conversation, InputFormat, Request
from handlers.request.inputs import CAPTION_QUESTION, InputParser
from handlers.request.labels import append_question, build_label_question
from handlers.request.names import RawParameters, normalize_parameters
from handlers.request.parameters import Parameters
from handlers.request.resolve import DefaultsFactory, resolve_parameters, validate_parameters
from handlers.request.values import check_object
from handlers.settings import Settings

NON_PARAMETER_KEYS = frozenset({"inputs", "messages", "image", "parameters"})


class _RequestOptions(BaseModel):
    """Options that are sent as parameters but do not affect decoding."""

    stream: bool = False
    question: str | None = None
    hypothesis_template: str | None = None


OPTION_NAMES = tuple(_RequestOptions.model_fields)


def parse_request(
    body: Mapping[str, Any],
    parameters_class: type[Parameters],
    get_defaults: DefaultsFactory,
    settings: Settings,
) -> Request:
    """Validate `body` without mutating it and without fetching or decoding its media.

    `get_defaults` receives the deployment's and the request's parameters, under their canonical
    names and not yet validated.
    """
    body = check_object(body, "body")
    if all(body.get(key) is None for key in ("inputs", "messages", "image")):
        raise RequestError("inputs: missing or null; send a string, a list of messages or an image")
    top_level = {key: value for key, value in body.items() if key not in NON_PARAMETER_KEYS}
    nested = body.get("parameters")
    raw = normalize_parameters(
        settings, top_level, {} if nested is None else check_object(nested, "parameters")
    )
    option_values = {name: raw.values.pop(name) for name in OPTION_NAMES if name in raw.values}
    options = validate_parameters(_RequestOptions, RawParameters(option_values))
    is_zero_shot = raw.get_original_name("choices") == "candidate_labels"
    if options.hypothesis_template is not None and not is_zero_shot:
        raise RequestError("hypothesis_template: requires `candidate_labels`; send both or neither")

    parser = InputParser(settings, "" if is_zero_shot else CAPTION_QUESTION)
    conversations, input_format = _parse_conversations(body, options.question, parser)
    only_raw_prompts = all(isinstance(conversation, str) for conversation in conversations)
    parameters = resolve_parameters(
        raw, parameters_class, get_defaults, settings, only_raw_prompts=only_raw_prompts
    )
    if is_zero_shot:
        question = build_label_question(parameters.choices or (), options.hypothesis_template)
        conversations = tuple(
            append_question(conversation, parser.parse_text(question, "candidate_labels"))
            for conversation in conversations
        )
        input_format = "labels"
    return Request(conversations, parameters, input_format, options.stream)


def _parse_conversations(
    body: Mapping[str, Any], question: str | None, parser: InputParser
) -> tuple[tuple[Conversation, ...], InputFormat]:
    inputs, messages, image = body.get("inputs"), body.get("messages"), body.get("image")
    if inputs is not None and messages is not None:
        raise RequestError("messages: cannot be combined with `inputs`; send one of them")
    if image is None and question is None:
        if messages is not None:
            return (parser.parse_messages(messages, "messages"),), "messages"
        return parser.parse_inputs(inputs, "inputs")
    if messages is not None or isinstance(inputs, list | tuple | Mapping):
        field = "question" if image is None else "image"
        raise RequestError(
            f"{field}: cannot be combined with messages; put it in a message's content"
        )
    if image is None:
        return (parser.parse_image_prompt(inputs, "inputs", question, "question"),), "question"
    # The Hub client repeats the image in `inputs`. Other clients send the question there.
    if inputs is None or inputs == image:
        input_format: InputFormat = "image" if question is None else "question"
        return (parser.parse_image_prompt(image, "image", question, "question"),), input_format
    if question is not None or (isinstance(inputs, str) and is_encoded_image(inputs)):
        raise RequestError("inputs: differs from `image`; send one image and one question")
    return (parser.parse_image_prompt(image, "image", inputs, "inputs"),), "image"
