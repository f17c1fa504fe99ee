"""A merged LoRA adapter matches PEFT's output, and unsupported adapters are rejected."""

from contextlib import closing

import pytest
import torch
import transformers
from safetensors.torch import save_file

from handlers.checkpoint import Checkpoint
from handlers.checkpoint.lora import merge_adapter, resolve_base_checkpoint
from handlers.errors import CheckpointError
from handlers.families import EndpointHandler
from tests.tiny.common import (
    NUM_BASE_TOKENS,
    make_decoder_config,
    make_random_tensors,
    write_json,
    write_tokenizer,
    write_weights,
)

LAYER = "model.layers.0.mlp.up_proj"
LORA_A, LORA_B = (f"base_model.model.{LAYER}.lora_{side}.weight" for side in "AB")
SHAPES = {LORA_A: (4, 6), LORA_B: (8, 4)}
GPT2_CONFIG = {"model_type": "gpt2", "n_embd": 32, "n_layer": 1, "n_head": 2, "vocab_size": 384}
TIED_CONFIG = make_decoder_config(tie_word_embeddings=True)


def merge_test_adapter(directory, shapes=SHAPES, **options):
    base = make_random_tensors({f"{LAYER}.weight": (8, 6)})[f"{LAYER}.weight"].bfloat16()
    write_weights(directory / "base", {f"{LAYER}.weight": base})
    write_json(directory, "adapter_config.json", {"peft_type": "LORA", "lora_alpha": 6} | options)
    tensors = {name: tensor.bfloat16() for name, tensor in make_random_tensors(shapes).items()}
    save_file(tensors, directory / "adapter_model.safetensors")
    weights, _ = merge_adapter(
        Checkpoint(directory), Checkpoint(directory / "base").open_weights(), {}
    )
    return weights.get_tensor(f"{LAYER}.weight"), base, tensors


@pytest.mark.parametrize(
    ("options", "scale"),
    [({}, 1.5), ({"use_rslora": True}, 3), ({"alpha_pattern": {"proj": 1, "up_proj": 2}}, 0.5)],
)
def test_merge_is_computed_in_float32(tmp_path, options, scale):
    weight, base, tensors = merge_test_adapter(tmp_path, **options)
    expected = base.float() + scale * tensors[LORA_B].float() @ tensors[LORA_A].float()
    torch.testing.assert_close(weight, expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"layer_replication": [[0, 1]]}, "layer_replication"),
        ({"a_future_variant": {"on": 1}}, "a_future_variant"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights pissa"),
        ({"peft_type": "IA3"}, "peft_type IA3"),
    ],
)
def test_unsupported_variant_is_rejected_by_name(tmp_path, options, message):
    with pytest.raises(CheckpointError, match=message):
        merge_test_adapter(tmp_path, **options)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (SHAPES | {LORA_A.replace(".0.", ".1."): (4, 6)}, r"layers\.1.*matches no tensor"),
        (SHAPES | {"base_model.model.score.weight": (2, 6)}, "score.weight matches no tensor"),
        ({LORA_A: (4, 6)}, "only one of the two"),
        (SHAPES | {LORA_A: (4, 7)}, "do not match"),
        (SHAPES | {LORA_A: (3, 6)}, "do not match"),
        ({}, "contains no tensors"),
    ],
)
def test_mismatched_tensors_are_rejected(tmp_path, shapes, message):
    with pytest.raises(CheckpointError, match=message):
        merge_test_adapter(tmp_path, shapes)


def test_adapter_without_base_name_requires_base_model_setting(tmp_path):
    write_json(tmp_path, "adapter_config.json", {})
    with pytest.raises(CheckpointError, match="set base_model"):
        resolve_base_checkpoint(Checkpoint(tmp_path), None)


PEFT_CASES = {
    "patterns": (
        make_decoder_config(),
        {
            "target_modules": "all-linear",
            "use_rslora": True,
            "rank_pattern": {"v_proj": 2},
            "alpha_pattern": {"layers.1.mlp.up_proj": 40},
        },
    ),
    "biases": (make_decoder_config("qwen2"), {"bias": "all", "modules_to_save": ["norm"]}),
    "embedding": (make_decoder_config(), {"target_modules": ["embed_tokens", "lm_head"]}),
    "tied embedding": (TIED_CONFIG, {"target_modules": ["embed_tokens"]}),
    "tied head": (TIED_CONFIG, {"target_modules": ["lm_head"]}),
    "tied and saved": (TIED_CONFIG, {"modules_to_save": ["embed_tokens", "lm_head"]}),
    "ensure tying": (
        TIED_CONFIG,
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "ensure tying LoRA": (
        TIED_CONFIG,
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "resized": (TIED_CONFIG, {"modules_to_save": ["embed_tokens", "lm_head"]}),
    "resized LoRA": (TIED_CONFIG, {"target_modules": ["embed_tokens", "q_proj"]}),
    "transposed": (GPT2_CONFIG, {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    "transposed with head": (GPT2_CONFIG, {"target_modules": ["c_proj", "lm_head"]}),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", PEFT_CASES)
def test_merged_adapter_matches_peft_output(tmp_path, case):
    peft = pytest.importorskip("peft")
    config, options = PEFT_CASES[case]
    torch.manual_seed(0)
    token_id_options = {"bos_token_id": None, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(**config, **token_id_options, initializer_range=0.2)
    base = transformers.AutoModelForCausalLM.from_config(config)
    base.save_pretrained(tmp_path / "base")
    write_tokenizer(tmp_path / "base", [])
    base.name_or_path = base.config.name_or_path = str(tmp_path / "base")
    if case.startswith("resized"):
        base.resize_token_embeddings(NUM_BASE_TOKENS + 8, mean_resizing=False)
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, task_type="CAUSAL_LM", **options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.eval().save_pretrained(tmp_path / "adapter")

    settings = {"dtype": "float32", "device": "cpu", "kv_cache_tokens": 256}
    with closing(EndpointHandler(tmp_path / "adapter", **settings)) as handler:
        [response] = handler({"inputs": "The cat", "max_new_tokens": 4, "details": True})
        prompt = handler.tokenizer.encode("The cat")
    tokens = response["details"]["tokens"]
    with torch.no_grad():
        logits = model(torch.tensor([prompt + [token["id"] for token in tokens]])).logits
    expected = logits[0, len(prompt) - 1 : -1].log_softmax(-1).max(-1)
    assert [token["id"] for token in tokens] == expected.indices.tolist()
    logprobs = [token["logprob"] for token in tokens]
    assert logprobs == pytest.approx(expected.values.tolist(), abs=1e-4)
