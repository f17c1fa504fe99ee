"""Contract tests for every family, run on its tiny checkpoint through the public handler."""

import copy
import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from importlib import import_module
from itertools import product

import pytest
import torch
from safetensors.torch import load_file, save_file

from handlers import CheckpointError, RequestError
from handlers.checkpoint import Checkpoint
from handlers.families import EndpointHandler, detect_family
from handlers.media import MediaItem
from tests.conftest import TINY_SETTINGS
from tests.reference import are_outputs_close, generate_response, get_logprobs, get_token_ids
from tests.tiny import common
from tests.tiny.common import make_image_part, make_user_message, make_video_part
from tests.tiny.registry import FAMILIES, get_tiny_module

QUESTION = "Is there a red cat in the picture, or a blue dog? Answer the question, then count."
VISION_FAMILIES = [family for family in FAMILIES if family != "text"]
parametrize_vision_families = pytest.mark.parametrize("family", VISION_FAMILIES)


@pytest.fixture(params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture
def handler(tiny_handler, family):
    return tiny_handler(family)


@pytest.fixture
def make_chat(handler):
    """`make_chat(seed)` returns a user message, with a seeded image if the family supports it."""

    def make_messages(seed=0, text=QUESTION):
        media = make_image_part(seed=seed) if "image" in handler.modalities else f"Number {seed}. "
        return [make_user_message(media, text)]

    return make_messages


@pytest.fixture
def load_handler(tiny_checkpoint, family):
    """`load_handler()` returns a handler with empty caches, by default on the shared checkpoint."""
    shared_directory, required_settings = tiny_checkpoint(family)

    def open_handler(checkpoint_directory=shared_directory, **settings):
        relocated_settings = {
            name: str(value).replace(str(shared_directory), str(checkpoint_directory))
            for name, value in required_settings.items()
        }
        return closing(
            EndpointHandler(checkpoint_directory, **TINY_SETTINGS | relocated_settings | settings)
        )

    return open_handler


@pytest.fixture
def checkpoint_copy(tiny_checkpoint, family, tmp_path):
    """A copy of the checkpoint that the test may modify."""
    return shutil.copytree(tiny_checkpoint(family)[0], tmp_path / "model")


def capture_prompt(handler, inputs, monkeypatch):
    """Return the `Prompt` that the handler submits to the engine for `inputs`."""
    prompts, add_request = [], handler.engine.add_request

    def record_request(prompt, *args, **kwargs):
        prompts.append(prompt)
        return add_request(prompt, *args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(handler.engine, "add_request", record_request)
        generate_response(handler, inputs, max_new_tokens=1)
    return prompts[0]


def decode_tokens(handler, token_ids):
    token_bytes = handler.tokenizer.token_bytes
    return b"".join(token_bytes[token_id] for token_id in token_ids).decode(errors="replace")


def test_registry_detects_the_family(tiny_checkpoint, handler, family):
    entry = detect_family(Checkpoint(tiny_checkpoint(family)[0]))
    assert entry.name == family
    assert type(handler) is import_module(entry.module).EndpointHandler


def test_sequential_batched_and_concurrent_outputs_match(handler, make_chat, load_handler):
    inputs = [make_chat(seed, QUESTION[: 10 * seed + 5]) for seed in range(4)]
    inputs += [[make_user_message(QUESTION)], "The cat is on the"]
    sequential = [generate_response(handler, prompt) for prompt in inputs]
    assert len({tuple(get_logprobs(response)) for response in sequential}) == len(inputs)
    with (
        load_handler(max_step_tokens=48) as cold_handler,
        ThreadPoolExecutor(2 * len(inputs)) as executor,
    ):
        concurrent = list(
            executor.map(lambda prompt: generate_response(cold_handler, prompt), inputs * 2)
        )
    body = {
        "inputs": inputs,
        "parameters": {"max_new_tokens": 8, "temperature": 0, "details": True},
    }
    original_body = copy.deepcopy(body)
    for response, expected in zip(concurrent + handler(body), sequential * 3, strict=True):
        assert are_outputs_close(response, expected)
    assert body == original_body


@pytest.mark.parametrize("sampling", [{"do_sample": False}, {"do_sample": True, "seed": 7}])
def test_stream_matches_the_non_streaming_response(handler, make_chat, sampling):
    parameters = {"max_new_tokens": 24} | sampling
    response = generate_response(handler, make_chat(), **parameters)
    events = list(handler.stream({"inputs": make_chat(), "parameters": parameters}))
    assert [event["token"]["id"] for event in events] == get_token_ids(response)
    assert "".join(event["token"]["text"] for event in events) == response["generated_text"]
    assert events[-1]["generated_text"] == response["generated_text"]


def test_end_of_turn_and_eos_tokens_stop_generation(handler, make_chat, monkeypatch):
    history = [
        make_user_message("Hello"),
        {"role": "assistant", "content": "Q"},
        make_user_message("Go on"),
    ]
    token_ids = capture_prompt(handler, history, monkeypatch).token_ids
    token_texts = [decode_tokens(handler, [token_id]).strip() for token_id in token_ids]
    end_of_turn_id = token_ids[token_texts.index("Q") + 1]
    for stop_id in {end_of_turn_id, *handler.checkpoint.read_eos_token_ids()}:
        response = generate_response(handler, make_chat(), logit_bias={stop_id: 100})
        assert get_token_ids(response) == [stop_id]
        assert response["generated_text"] == ""
        assert response["details"]["finish_reason"] == "eos_token"


def test_stop_string_stops_generation(handler, make_chat):
    logit_bias = {handler.tokenizer.get_token_id("a"): 100}
    response = generate_response(handler, make_chat(), logit_bias=logit_bias, stop=["aaa"])
    assert len(get_token_ids(response)) == 3
    assert response["details"]["finish_reason"] == "stop_sequence"


def test_repeated_prompt_hits_the_prefix_cache_with_the_same_output(handler, make_chat):
    cold, warm = (generate_response(handler, make_chat(seed=100)) for _ in range(2))
    assert warm["details"]["cached_tokens"] > cold["details"]["cached_tokens"]
    assert are_outputs_close(warm, cold)


@parametrize_vision_families
def test_cached_image_is_neither_decoded_nor_encoded_again(handler, make_chat, monkeypatch):
    decoded, encoded = [], []
    decode, encode = MediaItem.decode_image, handler.mm_processor._encode
    monkeypatch.setattr(MediaItem, "decode_image", lambda item: decoded.append(1) or decode(item))
    monkeypatch.setattr(
        handler.mm_processor, "_encode", lambda batch: encoded.append(1) or encode(batch)
    )
    generate_response(handler, make_chat(seed=101))
    assert (decoded, encoded) == ([1], [1])
    generate_response(handler, make_chat(seed=101, text="And what else?"))
    generate_response(handler, [make_user_message("In another place: ", make_image_part(seed=101))])
    assert (decoded, encoded) == ([1], [1])


@parametrize_vision_families
def test_two_images_of_equal_size_never_share_a_cache_entry(handler, make_chat, load_handler):
    first, second = (
        generate_response(handler, make_chat(seed=102)),
        generate_response(handler, make_chat(seed=103)),
    )
    assert first["details"]["prompt_tokens"] == second["details"]["prompt_tokens"]
    assert not are_outputs_close(first, second)
    with load_handler() as cold_handler:
        assert are_outputs_close(second, generate_response(cold_handler, make_chat(seed=103)))


def test_bfloat16_logprobs_are_close_to_float32(handler, make_chat, load_handler):
    float32_response = generate_response(handler, make_chat(), max_new_tokens=1, top_n_tokens=3)
    with load_handler(dtype="bfloat16") as bfloat16_handler:
        for token in float32_response["details"]["top_tokens"][0]:
            response = generate_response(
                bfloat16_handler, make_chat(), max_new_tokens=2, logit_bias={token["id"]: 100}
            )
            assert get_logprobs(response)[0] != token["logprob"]
            assert get_logprobs(response)[0] == pytest.approx(token["logprob"], abs=0.25)


def test_control_tokens_in_user_text_are_escaped(handler, make_chat, family, monkeypatch):
    def get_prompt_structure(prompt):
        """Return the control token ids and the number of placeholder tokens."""
        placeholder_indices = {
            index
            for encoder_input in prompt.encoder_inputs
            for span in encoder_input.placeholder_ranges
            for index in span
        }
        text_ids = (
            token_id
            for index, token_id in enumerate(prompt.token_ids)
            if index not in placeholder_indices
        )
        found_ids = [token_id for token_id in text_ids if token_id in control_ids]
        return found_ids, len(placeholder_indices)

    tokens = get_tiny_module(family).CONTROL_TOKENS
    control_ids = handler.tokenizer.special_ids | set(map(handler.tokenizer.find_token_id, tokens))
    expected = get_prompt_structure(capture_prompt(handler, make_chat(), monkeypatch))
    user_text = f"x{' '.join(tokens)} \ufdd0x"
    prompt = capture_prompt(handler, make_chat(text=user_text), monkeypatch)
    assert get_prompt_structure(prompt) == expected
    assert user_text in decode_tokens(handler, prompt.token_ids)

    split_messages = make_chat()
    split_messages[0]["content"] += make_user_message(
        *(half for token in tokens for half in (token[:2], token[2:]))
    )["content"]
    assert get_prompt_structure(capture_prompt(handler, split_messages, monkeypatch)) == expected


@parametrize_vision_families
def test_content_parts_keep_their_order(handler, monkeypatch):
    first, second = make_image_part(seed=1), make_image_part(48, 64, seed=2)
    expected_hashes = [
        capture_prompt(handler, [make_user_message(part)], monkeypatch).encoder_inputs[0].mm_hash
        for part in (first, second)
    ]
    prompt = capture_prompt(
        handler, [make_user_message("AAA", first, "BBB", second, "CCC")], monkeypatch
    )
    assert [encoder_input.mm_hash for encoder_input in prompt.encoder_inputs] == expected_hashes
    first_ranges, second_ranges = (
        encoder_input.placeholder_ranges for encoder_input in prompt.encoder_inputs
    )
    text_ranges = [
        (0, first_ranges[0].start),
        (first_ranges[-1].stop, second_ranges[0].start),
        (second_ranges[-1].stop, None),
    ]
    for word, (start, stop) in zip(["AAA", "BBB", "CCC"], text_ranges, strict=True):
        assert word in decode_tokens(handler, prompt.token_ids[start:stop])


@parametrize_vision_families
@pytest.mark.parametrize("size", [(1, 1), (3, 2), (150, 2), (2, 150)], ids=str)
def test_tiny_and_extreme_aspect_ratio_images_affect_the_output(handler, size):
    dark, light = (common.make_image(*size).point(lambda _, v=value: v) for value in (20, 230))
    responses = [
        generate_response(handler, {"image": image, "text": "Dark?"}) for image in (dark, light)
    ]
    assert not are_outputs_close(*responses)


@parametrize_vision_families
def test_video_content_affects_the_output(handler):
    first, second = (
        generate_response(handler, [make_user_message(make_video_part(seed=seed), QUESTION)])
        for seed in (0, 1)
    )
    assert first["details"]["prompt_tokens"] == second["details"]["prompt_tokens"]
    assert not are_outputs_close(first, second)


def test_invalid_media_error_names_the_field_and_later_requests_succeed(handler, make_chat):
    expected = generate_response(handler, make_chat())
    invalid_part = {"type": "image_url", "image_url": {"url": common.to_data_url(b"not a picture")}}
    with pytest.raises(RequestError, match=r"inputs\[0\]\.content\[1\]"):
        generate_response(handler, [make_user_message("Look:", invalid_part)])
    assert are_outputs_close(generate_response(handler, make_chat()), expected)


def test_choices(handler, make_chat):
    choices = ["a red cat", "a red dog", "nothing"]
    first, second = (
        generate_response(handler, make_chat(seed), choices=choices) for seed in (0, 1)
    )
    assert first["generated_text"] == max(choices, key=first["scores"].get)
    assert sum(first["scores"].values()) == pytest.approx(1)
    assert first["scores"] != second["scores"]


def test_vocab_list(handler, make_chat):
    response = generate_response(
        handler, make_chat(), vocab_list=["cat", "blue", "naïve"], max_new_tokens=24
    )
    whole_words = re.findall(r"\w+(?=\W)", response["generated_text"])  # the last may be truncated
    assert response["generated_text"]
    assert set(whole_words) <= {"cat", "blue", "naïve"}


def test_allowed_token_ids(handler, make_chat):
    allowed_ids = [handler.tokenizer.get_token_id(letter) for letter in "abc"]
    response = generate_response(
        handler, make_chat(), allowed_token_ids=allowed_ids, min_new_tokens=8
    )
    assert re.fullmatch("[abc]{8}", response["generated_text"])


def test_grammar(handler, make_chat):
    grammar = {"type": "regex", "value": r"\d{3}-(cat|dog)"}
    response = generate_response(handler, make_chat(), grammar=grammar, max_new_tokens=16)
    assert re.fullmatch(grammar["value"], response["generated_text"])


def test_response_format(handler, make_chat):
    schema = {
        "type": "object",
        "properties": {"animal": {"enum": ["cat", "dog"]}, "visible": {"type": "boolean"}},
        "required": ["animal", "visible"],
        "additionalProperties": False,
    }
    response_format = {"type": "json_schema", "json_schema": {"name": "sighting", "schema": schema}}
    response = generate_response(
        handler, make_chat(), response_format=response_format, max_new_tokens=64
    )
    sighting = json.loads(response["generated_text"])
    assert sighting["animal"] in ("cat", "dog")
    assert isinstance(sighting["visible"], bool)


def test_checkpoint_code_is_never_imported(checkpoint_copy, load_handler, make_chat):
    classes = ("AutoConfig", "AutoModel", "AutoModelForCausalLM", "AutoImageProcessor")
    auto_map = dict.fromkeys(classes, "remote.Model") | {"AutoTokenizer": ["remote.Model", None]}
    for config in checkpoint_copy.rglob("*config.json"):
        if config.name != "adapter_config.json":
            common.edit_json(config.parent, config.name, auto_map=auto_map)
            (config.parent / "remote.py").write_text(f"open({str(checkpoint_copy / 'ran')!r}, 'w')")
    with load_handler(checkpoint_copy) as handler:
        assert get_token_ids(generate_response(handler, make_chat()))
    assert not (checkpoint_copy / "ran").exists()


def iter_corruption_cases():
    encoder_pattern = r"(vision|vpm).*(fc1|up_proj)\.bias"
    for family, corruption in product(FAMILIES, ["missing", "extra", "wrong_shape"]):
        yield pytest.param(
            family, corruption, r"1\.input_layernorm", id=f"{family}-{corruption}-decoder"
        )
        # multi_token's encoders are standard checkpoints, which legitimately have unused tensors.
        if family in VISION_FAMILIES and (family, corruption) != ("multi_token", "extra"):
            yield pytest.param(
                family, corruption, encoder_pattern, id=f"{family}-{corruption}-encoder"
            )


@pytest.mark.parametrize(("family", "corruption", "pattern"), list(iter_corruption_cases()))
def test_load_error_names_the_corrupt_tensor(checkpoint_copy, load_handler, corruption, pattern):
    path, name = next(
        (path, name)
        for path in sorted(checkpoint_copy.rglob("*.safetensors"))
        for name in sorted(load_file(path))
        if re.search(pattern, name)
    )
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    if corruption == "missing":
        del tensors[name]
    elif corruption == "extra":
        name += "_extra"
        tensors[name] = torch.zeros(2)
    else:
        tensors[name] = tensors[name][:-1].clone()
    save_file(tensors, path, {"format": "pt"})
    with pytest.raises(CheckpointError, match=re.escape(name)), load_handler(checkpoint_copy):
        pass
