import shutil
from contextlib import closing

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from handlers import CheckpointError, RequestError
from handlers.families import EndpointHandler
from tests import reference
from tests.conftest import TINY_SETTINGS
from tests.subprocesses import run_python
from tests.tiny import common

MESSAGES = [{"role": "user", "content": "Is the cat on the table?"}]


@pytest.fixture
def checkpoint_directory(tiny_checkpoint, tmp_path):
    return shutil.copytree(tiny_checkpoint("text")[0], tmp_path / "model")


def load_handler(checkpoint_directory, **settings):
    return closing(EndpointHandler(checkpoint_directory, **TINY_SETTINGS | settings))


def test_chat_completion_matches_transformers(tiny_handler, checkpoint_directory):
    inputs = reference.load_reference_tokenizer(checkpoint_directory).apply_chat_template(
        MESSAGES, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )
    model = reference.load_reference_model(transformers.AutoModelForCausalLM, checkpoint_directory)
    reference.assert_equals_generate(
        reference.generate_response(tiny_handler("text"), MESSAGES), model, inputs
    )


def test_default_is_greedy_regardless_of_generation_config(tiny_handler, checkpoint_directory):
    common.write_json(
        checkpoint_directory, "generation_config.json", {"do_sample": True, "temperature": 5.0}
    )
    with load_handler(checkpoint_directory) as handler:
        [response] = handler({"inputs": MESSAGES, "max_new_tokens": 8, "details": True})
    assert reference.are_outputs_close(
        response, reference.generate_response(tiny_handler("text"), MESSAGES)
    )


def test_sentencepiece_base_model_completes_raw_prompts(checkpoint_directory):
    (checkpoint_directory / "tokenizer.json").unlink()
    common.write_sentencepiece(checkpoint_directory)
    with load_handler(checkpoint_directory) as handler:
        cat_id = handler.tokenizer.encode_plain(" cat")[0]
        response = reference.generate_response(
            handler, "The", max_new_tokens=2, logit_bias={cat_id: 100}
        )
        assert response["generated_text"] == handler.tokenizer.token_bytes[cat_id].decode() * 2
        with pytest.raises(RequestError, match="no chat template"):
            handler({"inputs": MESSAGES})


def test_think_tags_are_parsed_as_reasoning(tiny_handler):
    handler = tiny_handler("text")
    parser = handler.create_output_parser(
        handler.parse_request({"inputs": MESSAGES}).parameters, []
    )
    delta = parser.parse_delta("<think>\nHmm.\n</think>\n\nYes.", final=True)
    assert (delta.reasoning, delta.text) == ("Hmm.", "Yes.")


def test_enable_thinking_false_overrides_a_template_that_forces_reasoning(checkpoint_directory):
    (checkpoint_directory / "chat_template.jinja").write_text(common.CHATML + "<think>\n")
    with load_handler(checkpoint_directory) as handler:
        parameters = {"max_new_tokens": 2, "logit_bias": {handler.tokenizer.get_token_id("a"): 100}}
        thinking = reference.generate_response(handler, MESSAGES, **parameters)
        no_thinking = reference.generate_response(
            handler, MESSAGES, enable_thinking=False, **parameters
        )
    assert (thinking["reasoning"], thinking["generated_text"]) == ("aa", "")
    assert (no_thinking.get("reasoning"), no_thinking["generated_text"]) == (None, "aa")


def test_lora_adapter_matches_the_merged_model(
    tiny_handler, tiny_checkpoint, checkpoint_directory, tmp_path
):
    module, adapter = "model.layers.0.self_attn.q_proj", tmp_path / "adapter"
    down, up = common.make_random_tensors({"down": (4, 64), "up": (64, 4)}).values()
    common.write_json(adapter, "adapter_config.json", {"r": 4, "lora_alpha": 8})
    factors = {"A": down, "B": up}
    lora_tensors = {f"base_model.model.{module}.lora_{side}.weight": factors[side] for side in "AB"}
    save_file(lora_tensors, adapter / "adapter_model.safetensors")
    tensors = {
        name: x.clone() for name, x in load_file(checkpoint_directory / "model.safetensors").items()
    }
    tensors[f"{module}.weight"] += 2 * torch.mm(up, down)
    common.write_weights(checkpoint_directory, tensors)

    with (
        load_handler(adapter, base_model=str(tiny_checkpoint("text")[0])) as adapted,
        load_handler(checkpoint_directory) as merged,
    ):
        response = reference.generate_response(adapted, MESSAGES)
        assert reference.are_outputs_close(response, reference.generate_response(merged, MESSAGES))
    assert not reference.are_outputs_close(
        response, reference.generate_response(tiny_handler("text"), MESSAGES)
    )
    with pytest.raises(CheckpointError, match="only a text model's adapter"):
        load_handler(adapter, base_model=str(tiny_checkpoint("smolvlm")[0]))


def test_paged_model_runner_does_not_import_transformers(checkpoint_directory):
    script = (
        "import sys; from handler import EndpointHandler\n"
        "handler = EndpointHandler(sys.argv[1], kv_cache_tokens=256)\n"
        "handler({'inputs': 'Hi', 'max_new_tokens': 1}); handler.close()\n"
        "assert 'transformers' not in sys.modules"
    )
    run_python("-c", script, checkpoint_directory)
