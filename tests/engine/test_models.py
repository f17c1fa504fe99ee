import pytest
import torch

from handlers.layers.backends.device import DeviceConfig
from handlers.layers.linear import TorchLinear, linear_gelu, make_linear
from handlers.models.decoder import partition_layers
from tests.engine.checkpoints import (
    NATIVE_MODELS,
    TRANSFORMERS_MODELS,
    compute_reference_logprobs,
    generate_reference_ids,
)
from tests.reference import generate_response, get_logprobs, get_token_ids
from tests.tiny.common import CORPUS

SHORT, LONG = "Is the cat on the table?", " ".join(CORPUS[:3])


@pytest.mark.parametrize("name", [*NATIVE_MODELS, *TRANSFORMERS_MODELS])
def test_greedy_ids_equal_transformers(saved_model, load_handler, name, caplog):
    if name == "deepseek" and not _builds_without_query_rank(saved_model):
        pytest.skip("this transformers cannot build it; the Kimi-VL pack covers it")
    handler, model = load_handler(name, max_step_tokens=40), saved_model(name)[1]
    assert handler.engine.model_runner.name == ("packed" if name in NATIVE_MODELS else "stock")
    if name in ("gpt2", "linear_rope", "mixtral"):
        assert "recomputes" not in caplog.text
    # The last is a prefix of the second, but below the longrope threshold.
    for prompt in (SHORT, LONG, LONG[:30]):
        prompt_ids = handler.tokenizer.encode(prompt)
        response = generate_response(handler, prompt, max_new_tokens=20)
        # On 4.51, Gemma 2's cache disagrees with its own uncached pass beyond the window.
        settings = {"max_new_tokens": 20, "use_cache": name != "gemma2"}
        assert [get_token_ids(response)] == generate_reference_ids(model, prompt_ids, **settings)
        if name != "longrope":  # whose cached and uncached passes differ by design
            expected = compute_reference_logprobs(model, prompt_ids, get_token_ids(response))
            assert get_logprobs(response) == pytest.approx(expected, abs=1e-3)


def test_transformers_model_loads_no_hub_kernels(load_handler):
    model = load_handler("mixtral").engine.model_runner._model
    assert not getattr(model, "use_kernels", False)


def _builds_without_query_rank(saved_model):
    try:
        saved_model("deepseek")
    except TypeError:
        return False
    return True


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_prepacked_linear_matches_reference(dtype):
    torch.manual_seed(0)
    weight, bias, x = (torch.randn(size).to(dtype) for size in [(96, 64), (96,), (5, 64)])
    prepacked = make_linear(weight, bias, DeviceConfig(torch.device("cpu"), dtype))
    if dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        assert isinstance(prepacked, TorchLinear)  # oneDNN would raise
        return
    torch.testing.assert_close(prepacked(x), TorchLinear(weight, bias)(x))
    expected = linear_gelu(TorchLinear(weight.float(), bias.float()), x.float())
    torch.testing.assert_close(linear_gelu(prepacked, x), expected.to(dtype))


def test_layers_are_partitioned_only_if_the_first_device_is_too_small():
    assert partition_layers(30, 70, [100, 100]) == [range(30)]
    assert partition_layers(30, 120, [50, 100]) == [range(10), range(10, 30)]


def test_two_pipeline_stages_match_one(load_handler, monkeypatch):
    single_stage = load_handler("mistral")
    device_config = single_stage.device_config
    pipelined = DeviceConfig(
        device_config.device, device_config.dtype, pipeline_devices=(device_config.device,)
    )
    monkeypatch.setattr("handlers.base.resolve_device_config", lambda *_: pipelined)
    monkeypatch.setattr("handlers.models.decoder.MAX_WEIGHT_FRACTION", 0)
    two_stages = load_handler("mistral")
    assert len(two_stages.engine.model_runner.model.stages) == 2
    assert get_token_ids(generate_response(two_stages, LONG, max_new_tokens=9)) == get_token_ids(
        generate_response(single_stage, LONG, max_new_tokens=9)
    )
