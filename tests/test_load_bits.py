"""`load_bits` 8 and 4."""

import gc
import sys
from contextlib import closing
from dataclasses import replace

import pytest
import torch
import transformers

from handlers.checkpoint import Checkpoint
from handlers.errors import CheckpointError
from handlers.families import EndpointHandler
from handlers.layers.backends.device import resolve_device_config
from handlers.layers.quantization import make_quantized_linear
from handlers.worker.loader import load_model_runner
from tests.tiny.common import make_image_part, make_user_message, write_tokenizer

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
RELATIVE_ERRORS = {8: 0.015, 4: 0.12}  # on normal weights; NF4's own is 0.09


@pytest.fixture(params=[8, 4])
def bits(request):
    pytest.importorskip("bitsandbytes")
    return request.param


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("rows", [(1,), (5,), (2, 3)])
def test_quantized_linear_is_smaller_and_close_to_reference(bits, dtype, rows):
    torch.manual_seed(0)
    device_config = resolve_device_config("auto", dtype, bits)
    weight, bias, hidden = torch.randn(200, 128), 10 * torch.randn(200), torch.randn(*rows, 128)
    layer = make_quantized_linear(weight, bias, device_config)
    output = layer(hidden.to(device_config.device, device_config.dtype))
    exact = hidden @ weight.T
    assert (output.dtype, output.shape) == (device_config.dtype, exact.shape)
    assert (output.cpu() - bias - exact).norm() < RELATIVE_ERRORS[bits] * exact.norm()
    assert layer.weight.nbytes == weight.numel() * bits // 8


def test_outlier_row_does_not_change_other_rows(bits):
    torch.manual_seed(0)
    device_config = resolve_device_config("auto", "float32", bits)
    layer = make_quantized_linear(torch.randn(64, 64), None, device_config)
    hidden = torch.randn(3, 64, device=device_config.device)
    before = layer(hidden)
    hidden[2, :32] = 100
    torch.testing.assert_close(layer(hidden)[:2], before[:2])


def test_missing_bitsandbytes_is_named_in_the_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    device_config = replace(resolve_device_config("cpu", "float32", 16), load_bits=8)
    with pytest.raises(CheckpointError, match="need the bitsandbytes package"):
        make_quantized_linear(torch.ones(4, 4), None, device_config)


def measure_score_drift(exact, quantized, inputs):
    """The largest change in the log-probability of a fixed choice."""
    body = {"inputs": inputs, "choices": ["a", "b", "c", "d"]}
    before, after = (handler(body)[0]["scores"] for handler in (exact, quantized))
    return torch.tensor([after[key] / before[key] for key in before]).log().abs().max()


def test_merged_adapter_is_quantized(bits, tiny_handler):
    exact, quantized = tiny_handler("multi_token"), tiny_handler("multi_token", load_bits=bits)
    assert (
        1e-4
        < measure_score_drift(exact, quantized, [make_user_message(make_image_part(), "Hi")])
        < 25 * RELATIVE_ERRORS[bits]
    )


@pytest.mark.parametrize("model_type", ["gpt2", "gpt_neox"])
def test_transformers_model_is_quantized(bits, tmp_path, model_type):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    ids = {"vocab_size": 385, "bos_token_id": 384, "eos_token_id": 384}
    config = transformers.AutoConfig.for_model(model_type, **sizes, **ids, initializer_range=0.1)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    write_tokenizer(tmp_path, ["<|end|>"])
    settings = {"dtype": "float32", "kv_cache_tokens": 256}
    with (
        closing(EndpointHandler(tmp_path, **settings)) as exact,
        closing(EndpointHandler(tmp_path, load_bits=bits, **settings)) as quantized,
    ):
        assert 1e-4 < measure_score_drift(exact, quantized, "The cat") < 25 * RELATIVE_ERRORS[bits]


def test_moe_model_is_rejected(tiny_checkpoint):
    directory, settings = tiny_checkpoint("kimi_vl")
    with pytest.raises(CheckpointError, match=r"load_bits.*experts"):
        EndpointHandler(directory, load_bits=8, **settings)


@pytest.mark.real_weights
def test_quantized_smollm2_recalls_facts(bits):
    facts = {"What is the capital of France?": "Paris", "What is the capital of Japan?": "Tokyo"}
    with closing(EndpointHandler(SMOLLM2, load_bits=bits, kv_cache_tokens=1024)) as handler:
        responses = handler(
            {"inputs": [[make_user_message(prompt)] for prompt in facts], "max_new_tokens": 12}
        )
    for response, fact in zip(responses, facts.values(), strict=True):
        assert fact in response["generated_text"]


def count_live_tensor_bytes():
    gc.collect()
    tensors = (value for value in gc.get_objects() if issubclass(type(value), torch.Tensor))
    storages = (t.untyped_storage() for t in tensors if t.is_cpu and t.layout == torch.strided)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@pytest.mark.real_weights
@pytest.mark.parametrize(("load_bits", "expected_mib"), [(16, 257), (8, 156), (4, 106)])
def test_smollm2_takes_the_documented_memory(monkeypatch, load_bits, expected_mib):
    pytest.importorskip("bitsandbytes")
    monkeypatch.setattr(
        torch.backends.mkldnn, "is_available", lambda: False
    )  # prepacked bytes are opaque
    checkpoint, device_config = (
        Checkpoint(SMOLLM2),
        resolve_device_config("cpu", "bfloat16", load_bits),
    )
    model_runner = load_model_runner(checkpoint.config, checkpoint.open_weights(), device_config)
    loaded = count_live_tensor_bytes()
    del model_runner
    assert round((loaded - count_live_tensor_bytes()) / 2**20) == expected_mib
