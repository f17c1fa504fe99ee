import base64
import json
from contextlib import closing

import pytest

from handlers import RequestError
from handlers.errors import CheckpointError
from handlers.families.minicpm import EndpointHandler
from handlers.families.minicpm.versions import get_version_config
from tests.families.scripted import force_completion
from tests.reference import are_outputs_close, generate_response, get_token_ids
from tests.tiny import minicpm
from tests.tiny.common import (
    encode_png,
    make_image,
    make_image_part,
    make_user_message,
    make_video_part,
)

SMALL_IMAGE = make_image_part(30, 30)
OVERVIEW = "<image><unk></image>"
TILE = "<slice><unk></slice>"


@pytest.fixture
def handler(tiny_handler):
    return tiny_handler("minicpm")


def render_prompt(handler, *messages, **parameters):
    request = handler.parse_request({"inputs": list(messages), "parameters": parameters})
    processed_messages = handler.process_messages(request.conversations[0], request.parameters)
    return handler.render_prompt(processed_messages, request.parameters)


def resolve_decoding_mode(handler, **parameters):
    resolved = handler.parse_request(
        {"inputs": [make_user_message("Hi")], "parameters": parameters}
    ).parameters
    return resolved.do_sample, resolved.num_beams, resolved.repetition_penalty


def test_defaults_match_reference_implementation(handler):
    resolved = handler.parse_request({"inputs": [make_user_message("Hi")]}).parameters
    assert (resolved.temperature, resolved.top_p, resolved.top_k) == (0.7, 0.8, 100)
    assert (resolved.max_new_tokens, resolved.max_inp_length) == (2048, 16384)
    assert (
        resolve_decoding_mode(handler)
        == resolve_decoding_mode(handler, sampling=True)
        == (True, 1, 1.03)
    )


def test_sampling_false_selects_beam_search_and_do_sample_false_selects_greedy(handler):
    assert (
        resolve_decoding_mode(handler, sampling=False)
        == resolve_decoding_mode(handler, sampling="false")
        == (False, 3, 1.2)
    )
    assert resolve_decoding_mode(handler, sampling=False, num_beams=2) == (False, 2, 1.2)
    for greedy in ({"do_sample": False}, {"temperature": 0}):
        assert resolve_decoding_mode(handler, **greedy) == (False, 1, 1.0)
        assert resolve_decoding_mode(handler, sampling=False, **greedy) == (False, 1, 1.0)
    messages = [make_user_message(SMALL_IMAGE, "What?")]
    beam_response = generate_response(handler, messages, sampling=False, do_sample=None)
    assert are_outputs_close(
        beam_response, generate_response(handler, messages, num_beams=3, repetition_penalty=1.2)
    )


def test_repetition_penalty_excludes_prompt(handler):
    messages = [make_user_message("Hi")]
    [first_token_id] = get_token_ids(generate_response(handler, messages, max_new_tokens=1))
    prompt_token_id = handler.tokenizer.get_token_id("<|im_start|>")
    bias = {"logit_bias": {prompt_token_id: 30}, "max_new_tokens": 1}
    assert first_token_id != prompt_token_id
    assert get_token_ids(generate_response(handler, messages, repetition_penalty=100, **bias)) == [
        prompt_token_id
    ]


def test_length_parameters_are_clamped(handler):
    resolved = handler.parse_request(
        {"inputs": "Hi", "max_tokens": 10**6, "max_inp_length": 10**6}
    ).parameters
    assert (resolved.max_new_tokens, resolved.max_inp_length) == (16384, 20480)


@pytest.mark.parametrize(
    "inputs",
    ["word " * 30, [make_user_message("word " * 30)], [make_user_message(make_image_part(99, 99))]],
)
def test_prompt_over_max_inp_length_is_rejected(handler, inputs):
    with pytest.raises(RequestError, match="max_inp_length is 20"):
        generate_response(handler, inputs, max_inp_length=20)


def test_truncate_fits_prompt_to_max_inp_length(handler):
    response = generate_response(
        handler, [make_user_message("word " * 30)], max_inp_length=20, truncate=20
    )
    assert response["details"]["prompt_tokens"] == 20


def test_prompt_has_image_ids_and_slices_in_part_order(handler):
    messages = [make_user_message("Before:", SMALL_IMAGE), {"role": "assistant", "content": "OK"}]
    assert render_prompt(
        handler, *messages, make_user_message("After:", make_image_part(64, 64)), system_prompt="Hm"
    ) == (
        "<|im_start|>system\nHm<|im_end|>\n"
        f"<|im_start|>user\nBefore:\n<image_id>0</image_id>{OVERVIEW}<|im_end|>\n"
        "<|im_start|>assistant\nOK<|im_end|>\n"
        f"<|im_start|>user\nAfter:\n<image_id>1</image_id>{OVERVIEW}{TILE}{TILE}\n{TILE}{TILE}"
        "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )
    unsliced_prompt = render_prompt(
        handler, make_user_message(make_image_part(64, 64)), max_slice_nums=1, use_image_id=False
    )
    assert f"user\n{OVERVIEW}<|im_end|>" in unsliced_prompt


def test_packed_frames_have_no_placeholder_but_consume_image_ids(handler):
    message = make_user_message(
        SMALL_IMAGE, SMALL_IMAGE, " said ", SMALL_IMAGE, SMALL_IMAGE, SMALL_IMAGE, "Why?"
    )
    first, second, third = (f"<image_id>{image_id}</image_id>{OVERVIEW}" for image_id in (0, 1, 3))
    prompt = render_prompt(handler, message, temporal_ids=[[-1], [0, 5], [10, 15]])
    assert f"user\n{first}\n{second}said\n{third}\nWhy?<|im_end|>" in prompt


def test_frame_group_can_span_messages(handler):
    messages = [
        make_user_message(SMALL_IMAGE),
        {"role": "assistant", "content": "OK"},
        make_user_message(make_image_part(30, 20)),
    ]
    assert render_prompt(handler, *messages, temporal_ids=[[0, 5]]).count("<unk>") == 1
    early, late = (
        generate_response(handler, messages, temporal_ids=[[0, time]]) for time in (5, 50)
    )
    assert not are_outputs_close(early, late)  # temporal ids are part of the cache key


def test_video_matches_its_frames_with_explicit_temporal_ids(handler):
    part = make_video_part(num_frames=12, fps=6)
    [source] = handler.parse_request({"inputs": [make_user_message(part)]}).media_sources
    frames = list(handler.load_media(source).open_video().decode_frames([1, 3, 5, 7, 9, 11]))
    equivalent_parameters = {
        "max_slice_nums": 1,
        "use_image_id": False,
        "temporal_ids": [[2, 5, 8, 12], [15, 18]],
    }
    assert are_outputs_close(
        generate_response(handler, [make_user_message(part, "What?")], force_packing=4),
        generate_response(handler, [make_user_message(*frames, "What?")], **equivalent_parameters),
    )


def test_image_next_to_video_keeps_image_id_and_tiles(handler):
    prompt = render_prompt(
        handler, make_user_message(make_video_part(), make_image_part(64, 32)), num_frames=2
    )
    assert (
        f"{OVERVIEW}\n{OVERVIEW}\n<image_id>2</image_id>{OVERVIEW}{TILE}{TILE}<|im_end|>" in prompt
    )


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"temporal_ids": [[0]]}, "temporal_ids: there are 1 ids for 2 images"),
        ({"temporal_ids": [0, 5]}, r"temporal_ids\[0\]: expected a list"),
        ({"temporal_ids": [[], [0, 5]]}, r"temporal_ids\[0\]"),
        ({"temporal_ids": [[-2, 5]]}, r"temporal_ids\[0\]\[0\]"),
        ({"temporal_ids": [[0, 5]]}, "different grids"),
        ({"max_slice_nums": 0}, "max_slice_nums"),
        ({"max_slice_nums": 1000}, "max_slice_nums.*64"),
        ({"sampling": "perhaps"}, "sampling"),
        ({"choose_fps": 0}, "choose_fps"),
    ],
)
def test_invalid_parameter_is_named_in_error(handler, parameters, message):
    with pytest.raises(RequestError, match=message):
        generate_response(
            handler, [make_user_message(SMALL_IMAGE, make_image_part(64, 64))], **parameters
        )


@pytest.mark.parametrize("size", [(1, 1), (26, 28), (1, 5000), (900, 1)])
def test_extreme_image_sizes_are_accepted(handler, size):
    assert generate_response(handler, [make_user_message(make_image_part(*size), "What?")])[
        "details"
    ]["generated_tokens"]


def test_input_over_patch_or_token_limit_is_rejected(handler, monkeypatch):
    monkeypatch.setattr("handlers.families.minicpm.processor.MAX_PATCHES", 2048)
    with pytest.raises(RequestError, match="patches in total, but the limit is 2048"):
        generate_response(
            handler,
            [make_user_message(*[make_image(1, 60_000)] * 3)],
            temporal_ids=[[0, 1, 2]],
            max_slice_nums=1,
        )
    with pytest.raises(RequestError, match="requires 23400 tokens"):
        generate_response(
            handler,
            [make_user_message(make_video_part(num_frames=90, size=(256, 256)))],
            num_frames=90,
            max_slice_nums=64,
        )


def test_user_text_allows_grounding_tokens_and_escapes_media_tokens(handler):
    user_text = "<ref>cat</ref> (<image>./</image>) <unk>"
    token_ids = handler.tokenize_prompt(
        render_prompt(handler, make_user_message("<unk>", SMALL_IMAGE, user_text))
    )
    counts = [
        token_ids.count(handler.tokenizer.get_token_id(tag))
        for tag in ("<ref>", "<image>", "<unk>")
    ]
    assert counts == [1, 1, 1]


def test_token_id_zero_is_not_treated_as_padding(handler):
    assert handler.tokenizer.encode("!") == [0]
    assert not are_outputs_close(
        generate_response(handler, [make_user_message(SMALL_IMAGE, "Hi!")]),
        generate_response(handler, [make_user_message(SMALL_IMAGE, "Hi")]),
    )
    assert force_completion(handler, "!Hi!", [make_user_message("Hi")])["generated_text"] == "!Hi!"


@pytest.mark.parametrize(
    "encode_method", ["encode", "encode_plain"], ids=["special_tokens", "plain_text"]
)
def test_response_and_stream_include_reasoning_and_boxes(handler, monkeypatch, encode_method):
    monkeypatch.setattr(
        handler.tokenizer, "encode_plain", getattr(handler.tokenizer, encode_method)
    )
    text = "Hm.\n</think>\n\nA <ref>cat</ref><box>100 200 500 800</box>."
    messages = [make_user_message(SMALL_IMAGE, make_image_part(45, 30), "Where?")]
    boxes = [{"label": "cat", "box": [4, 6, 22, 24]}]
    response = force_completion(handler, text, messages, enable_thinking=True)
    assert response == {"generated_text": "A cat.", "reasoning": "Hm.", "boxes": boxes}
    events = force_completion(handler, text, messages, enable_thinking=True, stream=True)
    assert "".join(event["token"]["text"] for event in events) == "A cat."
    assert events[-1]["boxes"] == boxes


@pytest.mark.parametrize(("version", "eos_token"), [(2.6, "<|endoftext|>"), (4.0, "</s>")])
def test_earlier_versions_use_their_version_config(tmp_path, version, eos_token):
    minicpm.build_checkpoint(tmp_path, version)
    with closing(EndpointHandler(tmp_path, dtype="float32", kv_cache_tokens=1024)) as handler:
        assert handler.tokenizer.get_token_id(eos_token) in handler.stop_token_ids
        assert resolve_decoding_mode(handler) == (True, 1, 1.05)
        messages = [make_user_message(make_video_part(num_frames=12, fps=6), "What?")]
        prompt = render_prompt(handler, *messages)
        assert (prompt.count(OVERVIEW), prompt.count(TILE)) == (2, 4)
        first_token_id = handler.tokenizer.get_token_id("<s>" if version == 4.0 else "<|im_start|>")
        assert handler.tokenize_prompt(prompt)[0] == first_token_id
        assert generate_response(handler, messages)["details"]["generated_tokens"]
        assert not handler.parse_demo_request({"question": "Hi"}).parameters.enable_thinking
        for name, value in {"enable_thinking": True, "temporal_ids": [[0]]}.items():
            with pytest.raises(RequestError, match=f"{name}: only MiniCPM-V 4.5"):
                generate_response(handler, [make_user_message(SMALL_IMAGE)], **{name: value})


@pytest.mark.parametrize(
    ("version", "decoder_type"), [(2.6, "qwen2"), (4, "llama"), ("4.0", "llama"), (4.5, "qwen3")]
)
def test_registry_versions_map_to_their_configs(version, decoder_type):
    assert get_version_config({"version": version}).decoder_type == decoder_type


@pytest.mark.parametrize("version", ["2.5", 4.6, None])
def test_unsupported_version_is_rejected(version):
    with pytest.raises(CheckpointError, match=f"version {version}"):
        get_version_config({"version": version})


# The demo server's request format

GREEDY = {"max_new_tokens": 8, "do_sample": False, "details": True}


def make_base64_image(seed):
    return base64.b64encode(encode_png(make_image(30, 30, seed))).decode()


def make_demo_body(*contents, **fields):
    question = json.dumps([{"role": "user", "contents": contents}])
    return {"image": "", "question": question, "params": json.dumps(GREEDY)} | fields


def test_demo_body_matches_standard_request_with_thinking(handler):
    contents = [
        {"type": "image", "pairs": make_base64_image(2)},
        {"type": "text", "pairs": "What?"},
        "Why?",
    ]
    body = make_demo_body(
        *contents, image=make_base64_image(1), temporal_ids="[[0, 5]]", session_id="a"
    )
    messages = [
        make_user_message(make_image_part(30, 30, 1), make_image_part(30, 30, 2), "What?", "Why?")
    ]
    expected = generate_response(handler, messages, enable_thinking=True, temporal_ids=[[0, 5]])
    decoded_body = body | {
        key: json.loads(body[key]) for key in ("question", "params", "temporal_ids")
    }
    for variant in (body, {"inputs": body}, decoded_body):
        assert are_outputs_close(handler(variant)[0], expected)


def test_demo_thinking_is_disabled_explicitly_or_by_constraint(handler):
    for params in ({"enable_thinking": False, "stream": True}, {"choices": ["a", "b"]}):
        request = handler.parse_request(make_demo_body("Hi", params=json.dumps(params)))
        assert not request.parameters.enable_thinking and not request.stream


def test_hub_client_question_is_not_parsed_as_demo_body(handler):
    request = handler.parse_request(
        {"inputs": {"image": make_base64_image(1), "question": "[1] or [2]?"}}
    )
    assert request.input_format == "question" and not request.parameters.enable_thinking


@pytest.mark.parametrize(
    ("body", "field_path"),
    [
        (make_demo_body(question='[{"role": "user"'), "question: "),
        (make_demo_body(question=""), "question: "),
        (make_demo_body(question=[7]), r"question\[0\]: "),
        (make_demo_body(), "question: "),
        (make_demo_body({"type": "audio", "pairs": "x"}), r"question\[0\].contents\[0\]: "),
        (
            make_demo_body("Hi", {"type": "image", "pairs": "AAAA"}),
            r"question\[0\].contents\[1\].pairs: ",
        ),
        ({"inputs": make_demo_body("Hi", image="A" * 40)}, "inputs.image: "),
        (make_demo_body("Hi", image=5), "image: "),
        (make_demo_body("Hi", params="{"), "params: "),
        (make_demo_body("Hi", params="[1]"), "params: "),
        (make_demo_body("Hi", temporal_ids="[[0]]"), "temporal_ids: "),
    ],
)
def test_invalid_demo_body_error_names_demo_field(handler, body, field_path):
    with pytest.raises(RequestError, match=f"^{field_path}"):
        handler(body)


@pytest.mark.parametrize(
    ("completion", "result"),
    [
        ("Hm.\n</think>\n\nA <ref>cat</ref><box>1 2 3 4</box>", "<think>\nHm.\n</think>\n\nA cat"),
        ("Cut short", "<think>\nCut short"),
    ],
)
def test_demo_response_wraps_reasoning_in_think_tags(handler, monkeypatch, completion, result):
    [codec] = (route.create_codec() for route in handler.get_extra_routes() if route.path == "/api")
    monkeypatch.setattr(
        handler, "build_response", lambda _, completions: codec.build_response(completions)
    )
    response = force_completion(
        handler, completion, make_demo_body("Hi", image=make_base64_image(1), params="")
    )
    usage = {"output_tokens": len(handler.tokenizer.encode(result))}
    assert response == {"data": {"result": result, "usage": usage}}
