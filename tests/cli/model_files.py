"""Builds valid and invalid variants of the tiny checkpoints."""

import json
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.tiny import common

LORA_MODULE = "base_model.model.model.layers.0.self_attn.q_proj"
TRANSFORMERS_CONFIGS = {
    "gpt2": {},
    "gpt_neox": {},
    "gemma2": {"head_dim": 16, "num_key_value_heads": 2},
    "mixtral": {"num_key_value_heads": 2, "num_local_experts": 2},
}


class ModelFiles:
    """An editable checkpoint in `directory`. Hub ids under `lab/` resolve to its siblings."""

    def __init__(self, root, tiny_checkpoint):
        self.directory, self.settings = root / "model", {}
        self._tiny_checkpoint = tiny_checkpoint

    def copy_family(self, family):
        source_directory, settings = self._tiny_checkpoint(family)
        shutil.copytree(source_directory, self.directory)
        for name, path in settings.items():
            shutil.copytree(path, self.directory.with_name(name))
            self.settings[name] = f"lab/{name}"
        return self

    def write_adapter(self, base_family="text", rank=2, **options):
        self.copy_family(base_family).directory.rename(self.directory.with_name("base_model"))
        config = {"peft_type": "LORA", "base_model_name_or_path": "lab/base_model"} | options
        common.write_json(self.directory, "adapter_config.json", config)
        size = common.make_decoder_config()["hidden_size"]
        shapes = {"lora_A": (2, size), "lora_B": (size, rank)}
        tensors = {f"{LORA_MODULE}.{name}.weight": torch.ones(shapes[name]) for name in shapes}
        save_file(tensors, self.directory / "adapter_model.safetensors")
        return self

    def write_transformers_model(self, model_type):
        sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
        token_ids = {"vocab_size": 385, "bos_token_id": 384, "eos_token_id": 384}
        config = transformers.AutoConfig.for_model(
            model_type,
            num_hidden_layers=1,
            **sizes,
            **token_ids,
            **TRANSFORMERS_CONFIGS[model_type],
        )
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(self.directory)
        common.write_tokenizer(self.directory, ["<|end|>"])
        return self

    def update_settings(self, **settings):
        self.settings |= settings
        return self

    def update_config(self, repository="model", **values):
        path = self.directory.with_name(repository) / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | values))
        return self

    def delete_file(self, name):
        (self.directory / name).unlink()
        return self

    def truncate_weights(self, size):
        path = self.directory / "model.safetensors"
        path.write_bytes(path.read_bytes()[:size])
        return self

    def rewrite_weights(self, shapes=None, num_shards=1):
        """`shapes` maps a tensor name to its new shape, or to None to delete the tensor."""
        tensors = self._pop_tensors()
        for name, shape in (shapes or {}).items():
            if shape is None:
                del tensors[name]
            else:
                tensors[name] = torch.ones(shape)
        common.write_weights(self.directory, tensors, num_shards)
        return self

    def convert_to_pickle(self, name="pytorch_model.bin"):
        torch.save(self._pop_tensors(), self.directory / name)
        return self

    def _pop_tensors(self):
        tensors = {}
        for path in self.directory.glob("*.safetensors"):
            tensors |= {key: tensor.clone() for key, tensor in load_file(path).items()}
            path.unlink()
        (self.directory / common.INDEX_FILE).unlink(missing_ok=True)
        return tensors

    @property
    def options(self):
        return [f"--set={name}={value}" for name, value in self.settings.items()]
