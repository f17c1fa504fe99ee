"""Each family loads exactly the official tensors, at full size on the meta device."""

from importlib import import_module

import pytest
import torch

from handlers.checkpoint import Checkpoint, Weights
from handlers.cli.preflight import create_meta_handler
from handlers.errors import CheckpointError
from handlers.families import detect_family
from handlers.settings import Settings
from tests.conformance.packs import ROOT, read_pack_json, requires_packs
from tests.tiny.common import write_json
from tests.tiny.registry import get_tiny_module

pytestmark = requires_packs

PACKS = ("magma", "opencua", "kimi_vl", "minicpm_v")


def read_official_shapes(pack):
    shapes = read_pack_json(pack, "official/tensors.json")
    return shapes | (
        read_pack_json(pack, "official/tensors_inferred.json") if pack == "kimi_vl" else {}
    )


def load_on_meta(directory, shapes, **settings):
    """Call only `load_model`: `official/` has no tokenizer, and the engine needs real memory."""
    checkpoint, loaded_names = Checkpoint(directory), set()
    handler_class = import_module(detect_family(checkpoint).module).EndpointHandler
    handler = create_meta_handler(handler_class, checkpoint, Settings(**settings))
    weights = Weights.from_shapes(shapes).with_transform(
        lambda name, tensor: loaded_names.add(name) or tensor
    )
    model_runner = handler.load_model(weights)
    weights.check_all_loaded()
    return model_runner, loaded_names


@pytest.mark.parametrize("pack", PACKS)
def test_every_official_tensor_except_inv_freq_is_loaded(pack):
    shapes = read_official_shapes(pack)
    model_runner, loaded_names = load_on_meta(ROOT / pack / "official", shapes)
    assert loaded_names == {name for name in shapes if not name.endswith("rotary_emb.inv_freq")}
    assert model_runner.name == "packed"


@pytest.mark.parametrize("pack", PACKS)
def test_missing_vision_tensor_is_named_in_the_error(pack):
    shapes = read_official_shapes(pack)
    name = min(name for name in shapes if name.startswith(("vision_tower.", "vpm.")))
    del shapes[name]
    with pytest.raises(CheckpointError, match=name):
        load_on_meta(ROOT / pack / "official", shapes)


@pytest.mark.parametrize("family", ["opencua", "kimi_vl"])
def test_benchmark_checkpoints_have_the_official_shapes(family, tmp_path):
    tiny = get_tiny_module(family)
    shapes = tiny.write_configs(tmp_path, tiny.REAL_VISION, tiny.REAL_DECODER)
    assert {name: list(shape) for name, shape in shapes.items()} == read_pack_json(
        family, "official/tensors.json"
    )


def test_multi_token_loads_every_official_tensor(tmp_path):
    """Uses Whisper, the only encoder whose files are all in the pack."""
    files = read_pack_json("multi_token", "official/tensors.json")
    adapter, encoder = tmp_path / "adapter", tmp_path / "encoder"
    config = read_pack_json("multi_token", "official/base/config.json")
    builder = {"model_type": "mistral-lmm", "modality_builder": "audio_whisper"}
    write_json(adapter, "config.json", config | builder)
    write_json(adapter, "adapter_config.json", {"peft_type": "LORA", "r": 64, "lora_alpha": 16})
    for name in ("config.json", "preprocessor_config.json"):
        write_json(
            encoder, name, read_pack_json("multi_token", f"official/encoders/whisper/{name}")
        )
    for path, group in {
        adapter / "adapter_model.bin": "adapter_model",
        adapter / "non_lora_trainables.bin": "non_lora_trainables/audio_whisper",
        encoder / "pytorch_model.bin": "encoders/whisper",
    }.items():
        meta_tensors = {
            name: torch.empty(shape, device="meta") for name, shape in files[group].items()
        }
        torch.save(meta_tensors, path)
    model_runner, loaded_names = load_on_meta(adapter, files["base"], encoder=str(encoder))
    assert (model_runner.name, loaded_names) == ("packed", set(files["base"]))
