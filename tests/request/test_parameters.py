import json

import pytest

from handlers.request import Grammar, Parameters, parse_request
from tests.request.parsing import SETTINGS, get_request_error, parse_body

MESSAGES = [{"role": "user", "content": "Hi"}]
SAMPLING_DEFAULTS = {
    "do_sample": True,
    "temperature": 0.7,
    "top_k": 100,
    "repetition_penalty": 1.03,
}
SCHEMA = {"type": "object", "properties": {"name": {"type": "string"}}}
REGEX = {"type": "regex", "value": "a+"}


def get_changed_parameters(parameters, defaults=None, inputs=MESSAGES, **settings):
    """Return the resolved parameters that differ from greedy decoding of 512 tokens."""
    parsed = parse_body(
        {"inputs": inputs, "parameters": parameters}, defaults, **settings
    ).parameters
    baseline = Parameters(max_new_tokens=512)
    return {name: value for name, value in parsed if value != getattr(baseline, name)}


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"max_tokens": 3}, {"max_new_tokens": 3}),
        ({"max_completion_tokens": 3, "max_tokens": 3}, {"max_new_tokens": 3}),
        ({"stop_sequences": ["a"]}, {"stop": ("a",)}),
        ({"stop": "a,b"}, {"stop": ("a,b",)}),
        ({"num_return_sequences": 2}, {"n": 2}),
        ({"logprobs": True, "top_logprobs": 2}, {"details": True, "top_n_tokens": 2}),
        ({"logit_bias": {"5": -100}}, {"logit_bias": {5: -100}}),
        ({"generate_kwargs": {"max_new_tokens": 3}}, {"max_new_tokens": 3}),
        ({"chat_template_kwargs": {"enable_thinking": True}}, {"enable_thinking": True}),
        ({"top_k": -1, "seed": None, "tools": None}, {}),
        ({"temperature": 1e-300}, {"temperature": 1e-5, "do_sample": True}),
        ({"top_p": 0}, {"top_p": 1e-6}),
        ({"max_length": 40}, {"max_length": 40, "max_new_tokens": None}),
        ({"min_new_tokens": 600}, {"min_new_tokens": 600, "max_new_tokens": 600}),
    ],
)
def test_aliases_and_values_are_normalized(overrides, expected):
    assert get_changed_parameters(overrides) == expected


def test_nested_parameters_override_top_level_keys():
    body = {"inputs": "Hi", "max_tokens": 9, "seed": 1, "parameters": {"max_new_tokens": 3}}
    parameters = parse_body(body).parameters
    assert (parameters.max_new_tokens, parameters.seed) == (3, 1)


def test_query_string_values_are_coerced():
    query = {"max_new_tokens": "3", "temperature": "0", "details": "true", "watermark": "false"}
    assert get_changed_parameters(query, SAMPLING_DEFAULTS) == {
        "max_new_tokens": 3,
        "temperature": 0,
        "details": True,
    }
    assert get_changed_parameters({"do_sample": "false"}, SAMPLING_DEFAULTS) == {}
    assert parse_body({"inputs": "Hi", "parameters": {"stream": "true"}}).stream


def test_langchain_defaults_decode_greedily():
    langchain_defaults = {
        "max_new_tokens": 512,
        "do_sample": False,
        "temperature": 0.8,
        "top_p": 0.95,
    }
    langchain_defaults |= {
        "typical_p": 0.95,
        "return_full_text": False,
        "watermark": False,
        "stop": [],
    }
    assert get_changed_parameters(langchain_defaults, SAMPLING_DEFAULTS) == {
        "temperature": 0.8,
        "top_p": 0.95,
        "typical_p": 0.95,
    }


def test_openai_no_op_values_are_accepted():
    body = {"messages": MESSAGES, "model": "dummy", "user": "u", "stream": True, "n": 1, "top_p": 1}
    body |= {"stream_options": {"include_usage": True}, "tools": [], "tool_choice": "none"}
    body |= {"frequency_penalty": 0, "logprobs": False, "store": False, "logit_bias": {}}
    request = parse_body(body | {"response_format": {"type": "text"}})
    assert request.stream
    assert dict(request.parameters) == dict(Parameters(max_new_tokens=512))


@pytest.mark.parametrize(
    ("family", "deployment", "overrides", "expected"),
    [
        ({}, {}, {"top_k": 5}, {"top_k": 5}),
        ({}, {}, {"temperature": 0.5}, {"do_sample": True, "temperature": 0.5}),
        ({}, {}, {"do_sample": True, "temperature": 0}, {"temperature": 0}),
        (SAMPLING_DEFAULTS, {}, {}, SAMPLING_DEFAULTS),
        (SAMPLING_DEFAULTS, {}, {"do_sample": False}, {}),
        (
            SAMPLING_DEFAULTS,
            {},
            {"do_sample": False, "presence_penalty": 1},
            {"presence_penalty": 1},
        ),
        (SAMPLING_DEFAULTS, {}, {"num_beams": 3}, {"num_beams": 3, "repetition_penalty": 1.03}),
        (SAMPLING_DEFAULTS, {"top_k": 5}, {}, SAMPLING_DEFAULTS | {"top_k": 5}),
        (SAMPLING_DEFAULTS, {"do_sample": False}, {}, {}),
        ({}, SAMPLING_DEFAULTS, {"do_sample": False}, {}),
        ({}, {"temperature": 0}, {"do_sample": True}, {"do_sample": True}),
        ({"num_beams": 3}, {}, {"do_sample": True}, {"do_sample": True}),
        ({}, {"max_tokens": 9}, {}, {"max_new_tokens": 9}),
        ({}, {"max_tokens": 9}, {"max_length": 7}, {"max_length": 7, "max_new_tokens": None}),
        ({}, {"min_tokens": 9}, {"max_tokens": 2}, {"min_new_tokens": 2, "max_new_tokens": 2}),
    ],
)
def test_request_overrides_deployment_overrides_family(family, deployment, overrides, expected):
    assert get_changed_parameters(overrides, family, default_parameters=deployment) == expected


def test_constraint_drops_conflicting_defaults():
    family = {"enable_thinking": True, "num_beams": 3}
    deployment = {"stop": "\n", "grammar": REGEX}
    parameters = get_changed_parameters({"choices": ["a"]}, family, default_parameters=deployment)
    assert parameters == {"choices": ("a",), "enable_thinking": False}


def test_vocab_list_has_its_own_defaults():
    overrides = {"vocab_list": ["yes"]}
    expected_for_chat = {"vocab_list": ("yes",), "enable_thinking": False, "max_new_tokens": 30}
    expected_for_raw_prompt = expected_for_chat | {
        "return_full_text": True,
        "no_repeat_ngram_size": 3,
    }
    assert get_changed_parameters(overrides) == expected_for_chat
    assert (
        get_changed_parameters(overrides | {"do_sample": False}, SAMPLING_DEFAULTS, "Hi")
        == expected_for_raw_prompt
    )
    assert (
        get_changed_parameters(
            overrides | {"return_full_text": False, "no_repeat_ngram_size": 0}, {}, "Hi"
        )
        == expected_for_chat
    )
    assert get_changed_parameters(overrides | {"max_length": 50}) == expected_for_chat | {
        "max_length": 50,
        "max_new_tokens": None,
    }


@pytest.mark.parametrize(
    "overrides",
    [
        {"grammar": {"type": "json", "value": SCHEMA}},
        {"grammar": {"type": "json", "value": json.dumps(SCHEMA)}},
        {"grammar": {"type": "json_schema", "value": {"name": "a", "schema": SCHEMA}}},
        {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "a", "schema": SCHEMA},
            }
        },
        {"response_format": {"type": "json_object", "value": SCHEMA}},
    ],
)
def test_all_schema_formats_are_normalized(overrides):
    [name] = overrides
    grammar = Grammar(type="json", value=SCHEMA, field=name)
    assert get_changed_parameters(overrides) == {"grammar": grammar, "enable_thinking": False}


def test_json_mode_and_regex():
    any_object = Grammar(type="json", value={"type": "object"}, field="response_format")
    assert (
        get_changed_parameters({"response_format": {"type": "json_object"}})["grammar"]
        == any_object
    )
    assert get_changed_parameters({"grammar": REGEX})["grammar"] == Grammar(**REGEX)


def test_family_can_add_parameters_and_read_explicit_values():
    class SliceParameters(Parameters):
        max_slice_nums: int = 9

    def get_defaults(overrides):
        assert overrides == {"max_new_tokens": 3, "max_slice_nums": "2", "seed": 1}
        return {"top_k": 4}

    settings = SETTINGS.model_copy(update={"default_parameters": {"seed": 1}})
    body = {"inputs": "Hi", "max_tokens": 3, "max_slice_nums": "2"}
    parameters = parse_request(body, SliceParameters, get_defaults, settings).parameters
    assert (parameters.max_slice_nums, parameters.top_k) == (2, 4)
    assert parameters.model_fields_set == {"max_new_tokens", "max_slice_nums", "seed", "top_k"}


@pytest.mark.parametrize(
    ("overrides", "expected_prefix"),
    [
        ("fast", "parameters: expected an object"),
        ({"temprature": 1}, "temprature: unknown parameter; did you mean `temperature`?"),
        ({"tools": [{"type": "function"}]}, "tools: not supported"),
        ({"watermark": True}, "watermark: not supported"),
        ({"candidate_labels": ["a"], "multi_label": True}, "multi_label: not supported"),
        ({"candidate_labels": ["a"], "hypothesis_template": "No gap"}, "hypothesis_template: has"),
        ({"hypothesis_template": "{}"}, "hypothesis_template: requires `candidate_labels`"),
        ({"max_tokens": 3, "max_new_tokens": 4}, "max_new_tokens: conflicts with `max_tokens`"),
        ({"max_tokens": 0}, "max_tokens: should be greater than or equal to 1"),
        ({"max_new_tokens": True}, "max_new_tokens: expected a number"),
        ({"max_new_tokens": 2.5}, "max_new_tokens: should be a valid integer"),
        ({"temperature": -1}, "temperature: should be greater"),
        ({"temperature": float("nan")}, "temperature: should be"),
        ({"top_p": "nan"}, "top_p: should be"),
        ({"repetition_penalty": 1e-300}, "repetition_penalty: should be greater"),
        ({"frequency_penalty": 1e300}, "frequency_penalty: should be less"),
        ({"length_penalty": float("inf")}, "length_penalty: should be"),
        ({"logit_bias": {"1": 1e39}}, "logit_bias.1: should be less"),
        ({"logit_bias": {"the": 1}}, "logit_bias.the: should be a valid integer"),
        ({"seed": 2**64}, "seed: should be less"),
        ({"stream": "maybe"}, "stream: should be a valid boolean"),
        ({"stop": [""]}, "stop[0]: "),
        ({"stop": ["\udc00"]}, "stop: character 0 is an unpaired"),
        ({"vocab_list": "yes no"}, "vocab_list: expected a list"),
        ({"vocab_list": [""]}, "vocab_list[0]: expected a non-blank string"),
        ({"vocab_list": [1, 2]}, "vocab_list[0]: should be a valid string"),
        ({"vocab_list": []}, "vocab_list: the list is empty"),
        ({"allowed_token_ids": [-1]}, "allowed_token_ids[0]: should be greater"),
        ({"choices": ["a", " "]}, "choices[1]: expected a non-blank string"),
        ({"candidate_labels": ["a", "a"]}, "candidate_labels: contains a duplicate entry"),
        ({"grammar": {"type": "lark", "value": "a"}}, "grammar.type: missing or unknown"),
        ({"grammar": {"type": "regex"}}, "grammar: type regex requires"),
        ({"grammar": {"type": "json", "value": "{"}}, "grammar.value: not valid JSON"),
        (
            {"grammar": {"type": "json", "value": {"const": float("nan")}}},
            "grammar.value: expected",
        ),
        (
            {"grammar": {"type": "json", "value": '{"const": "\\ud800"}'}},
            "grammar.value: character",
        ),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "a"}}},
            "response_format.json_schema.schema: expected an object",
        ),
        ({"choices": ["a"], "response_format": REGEX}, "response_format: cannot be combined"),
        (
            {"grammar": REGEX, "enable_thinking": True},
            "enable_thinking: cannot be combined with `grammar`",
        ),
        ({"num_beams": 2, "do_sample": True}, "num_beams: beam search cannot sample"),
        ({"num_beams": 2, "temperature": 0.5}, "num_beams: beam search cannot sample"),
        ({"num_beams": 2, "n": 3}, "n: 3 exceeds num_beams=2"),
        ({"best_of": 2}, "best_of: requires sampling"),
        ({"best_of": 2, "n": 3, "do_sample": True}, "best_of: 2 is less than n=3"),
        ({"choices": ["a"], "n": 2}, "n: `choices` are scored"),
        ({"choices": ["a"], "num_beams": 2}, "num_beams: `choices` are scored"),
        ({"choices": ["a"], "stop": "."}, "stop: `choices` are scored"),
        ({"min_new_tokens": 5, "max_new_tokens": 4}, "min_new_tokens: 5 exceeds max_new_tokens=4"),
    ],
)
def test_parameter_error_uses_the_original_name(overrides, expected_prefix):
    assert get_request_error({"inputs": "Hi", "parameters": overrides}).startswith(expected_prefix)
