"""For any JSON body, the parser returns a valid request or raises a short `RequestError`."""

import copy
import json

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from handlers.errors import RequestError
from handlers.request import Parameters
from handlers.request.inputs import MEDIA_PART_MODALITIES, ROLES
from handlers.request.names import ALIASES, NESTED_PARAMETER_KEYS, UNSUPPORTED_PARAMETERS
from tests.request.parsing import make_user_chat, parse_body

fuzz_settings = settings(
    max_examples=300,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)

PAYLOAD = "a private payload " * 5
PARAMETER_NAMES = [
    *Parameters.model_fields,
    *ALIASES,
    *NESTED_PARAMETER_KEYS,
    *UNSUPPORTED_PARAMETERS,
    "stream",
    "question",
    PAYLOAD,
]
KEYS = ["role", "content", "type", "text", "url", "value", "schema", "image", "name", PAYLOAD]
EDGE_CASE_VALUES = [None, True, False, 0, 1, 2, -1, 0.5, 10**30, float("nan"), float("inf"), 1e-320]
EDGE_CASE_VALUES += [
    "",
    " ",
    "2",
    "false",
    "\ud800",
    "{}",
    PAYLOAD,
    "json",
    "regex",
    *ROLES,
    *MEDIA_PART_MODALITIES,
]

scalars = st.sampled_from(EDGE_CASE_VALUES)
json_values = st.recursive(
    scalars,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3)
    ),
    max_leaves=4,
)

TOOL_CALL = {"function": {"name": "f", "arguments": {"a": 1}}}
VALID_BODIES = [
    {"inputs": ["Hi", make_user_chat("Hi")], "parameters": {"candidate_labels": ["a", "b"]}},
    {"inputs": {"image": "AAAA", "question": "Why?"}, "logit_bias": {"1": 1}, "stop": ["a"]},
    {"inputs": "AAAA", "image": "AAAA", "question": "Why?", "vocab_list": ["a"]},
    {
        "inputs": make_user_chat(
            {"type": "text", "text": "Hi"}, {"type": "image", "image": {"url": "AAAA"}}
        )
    },
    {
        "messages": [
            *make_user_chat("Hi"),
            {"role": "assistant", "content": None, "tool_calls": [TOOL_CALL]},
        ],
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": {}}},
    },
]


def iter_locations(value):
    keys = value if isinstance(value, dict) else range(len(value)) if type(value) is list else ()
    for key in keys:
        yield value, key
        yield from iter_locations(value[key])


def assert_parsed_or_rejected(body):
    original_json = json.dumps(body)
    try:
        request = parse_body(body)
    except RequestError as error:
        error_text = str(error)
        assert ": " in error_text and PAYLOAD not in error_text and len(error_text.encode()) < 300
    else:
        json.dumps(request.parameters.model_dump(), allow_nan=False, ensure_ascii=False).encode()
        assert request.parameters.temperature > 0 or not request.parameters.do_sample
        assert request.conversations and all(request.conversations)
        for chat in request.conversations:
            parts = (
                [chat]
                if isinstance(chat, str)
                else [part for message in chat for part in message.parts]
            )
            "".join(part for part in parts if isinstance(part, str)).encode()  # no lone surrogate
    assert json.dumps(body) == original_json


@fuzz_settings
@given(
    st.dictionaries(st.sampled_from(PARAMETER_NAMES), scalars | json_values, min_size=1, max_size=3)
)
def test_arbitrary_parameters(parameters):
    assert_parsed_or_rejected({"inputs": "Hi", "parameters": parameters})


def test_each_parameter_with_each_edge_case_value():
    for name in PARAMETER_NAMES:
        for value in EDGE_CASE_VALUES[:19]:
            assert_parsed_or_rejected({"inputs": "Hi", name: value})
            assert_parsed_or_rejected({"inputs": "Hi", name: [value]})


@fuzz_settings
@given(st.sampled_from(VALID_BODIES), st.integers(0, 1000), json_values)
def test_valid_body_with_one_value_replaced(body, index, value):
    parse_body(body := copy.deepcopy(body))
    locations = list(iter_locations(body))
    parent, key = locations[index % len(locations)]
    parent[key] = value
    assert_parsed_or_rejected(body)
