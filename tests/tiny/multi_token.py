"""A multi_token adapter, with its base model in `base/` and its encoder in `encoder/`."""

import io
import wave
from functools import partial

import numpy as np
import torch

from tests.tiny.common import (
    get_decoder_shapes,
    get_siglip_shapes,
    make_decoder_config,
    make_random_tensors,
    write_json,
    write_random_weights,
    write_sentencepiece,
    write_weights,
)

CONTROL_TOKENS = ["<s>", "</s>", "<image>"]
PEFT_PREFIX = "base_model.model.model."
CHAT_TEMPLATE = (
    "{% set system = messages[0].content + '\n\n' if messages[0].role == 'system' else '' %}"
    "{{ bos_token }}{% for message in messages[1 if system else 0:] %}"
    "{% if message.role == 'assistant' %}{{ ' ' + message.content + eos_token }}"
    "{% else %}{{ ' [INST] ' + (system if loop.first else '') + message.content + ' [/INST]' }}"
    "{% endif %}{% endfor %}"
)
DECODER = make_decoder_config("mistral", sliding_window=4096, bos_token_id=1, eos_token_id=2)
FEATURE_SIZE = 32  # the output size of every tiny encoder
ENCODER_CONFIG = {
    "hidden_size": FEATURE_SIZE,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
CLIP_CONFIG = ENCODER_CONFIG | {"image_size": 56, "patch_size": 14}
REAL_DECODER = DECODER | {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 32768,
}
REAL_CLIP = CLIP_CONFIG | {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "image_size": 336,
}


def build_checkpoint(directory):
    return write_vision_clip(directory, DECODER, CLIP_CONFIG, 4, write_tiny_weights)


def build_full_width_checkpoint(
    directory, *, decoder_layers=None, encoder_layers=None, device="cpu"
):
    """Mistral-7B and CLIP ViT-L/14-336 with random bf16 weights and the tiny tokenizer."""
    decoder, vision_config = dict(REAL_DECODER), dict(REAL_CLIP)
    decoder["num_hidden_layers"] = decoder_layers or decoder["num_hidden_layers"]
    vision_config["num_hidden_layers"] = encoder_layers or vision_config["num_hidden_layers"]
    write_tensors = partial(write_random_weights, device=device)
    return write_vision_clip(directory, decoder, vision_config, 64, write_tensors)


def write_tiny_weights(directory, shapes):
    write_weights(directory, make_random_tensors(shapes))


def write_vision_clip(directory, decoder, vision_config, rank, write_tensors):
    write_clip(directory / "encoder", vision_config, write_tensors)
    sizes = vision_config["hidden_size"], decoder["hidden_size"]
    projector = get_mlp_shapes("vision_clip_lmm_projector.", *sizes)
    return write_adapter(directory, "vision_clip", projector, decoder, rank, write_tensors)


def write_adapter(
    directory, builder, projector_shapes, config=DECODER, rank=4, write_tensors=write_tiny_weights
):
    """Write the adapter and its base model, and return the settings required to load them."""
    shapes = get_decoder_shapes(config)
    write_json(directory / "base", "config.json", config)
    write_sentencepiece(directory / "base", chat_template=CHAT_TEMPLATE)
    write_tensors(directory / "base", shapes)

    lora_shapes = {}
    for name, shape in shapes.items():
        if name.endswith("_proj.weight"):
            module = f"base_model.model.{name.removesuffix('.weight')}"
            lora_shapes[f"{module}.lora_A.weight"] = (rank, shape[1])
            lora_shapes[f"{module}.lora_B.weight"] = (shape[0], rank)
    adapter_config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank / 4}
    write_json(directory, "adapter_config.json", adapter_config)
    model_fields = {"model_type": "mistral-lmm", "modality_builder": builder}
    write_json(directory, "config.json", config | model_fields)
    torch.save(make_random_tensors(lora_shapes), directory / "adapter_model.bin")
    torch.save(
        make_random_tensors(add_prefix(PEFT_PREFIX, projector_shapes)),
        directory / "non_lora_trainables.bin",
    )
    return {"base_model": str(directory / "base"), "encoder": str(directory / "encoder")}


def write_clip(directory, config, write_tensors):
    hidden_size, image_size = config["hidden_size"], config["image_size"]
    shapes = get_siglip_shapes(config, "")
    del shapes["embeddings.patch_embedding.bias"]
    shapes |= {
        "embeddings.position_embedding.weight": (
            (image_size // config["patch_size"]) ** 2 + 1,
            hidden_size,
        ),
        "embeddings.class_embedding": (hidden_size,),
        "pre_layrnorm.weight": (hidden_size,),
        "pre_layrnorm.bias": (hidden_size,),
    }
    write_json(directory, "config.json", {"model_type": "clip", "vision_config": config})
    write_json(
        directory,
        "preprocessor_config.json",
        {"size": image_size, "crop_size": image_size, "resample": 3},
    )
    write_tensors(directory, add_prefix("vision_model.", shapes))


def add_prefix(prefix, shapes):
    return {prefix + name: shape for name, shape in shapes.items()}


def get_linear_shapes(name, input_size, output_size):
    return {f"{name}.weight": (output_size, input_size), f"{name}.bias": (output_size,)}


def get_mlp_shapes(prefix, input_size, output_size, first_index=0):
    shapes = get_linear_shapes(f"{prefix}{first_index}", input_size, output_size)
    return shapes | get_linear_shapes(f"{prefix}{first_index + 2}", output_size, output_size)


def get_token_mlp_shapes(prefix, num_tokens, input_size, first_index=0):
    shapes = {}
    for index in range(num_tokens):
        shapes |= get_mlp_shapes(
            f"{prefix}{index}.", input_size, DECODER["hidden_size"], first_index
        )
    return shapes


def encode_wav(duration_s, rate=16000, seed=0):
    """Return a WAV file of noise with increasing amplitude, so that all segments differ."""
    length = round(duration_s * rate)
    samples = np.random.default_rng(seed).uniform(-1, 1, length) * np.linspace(1e3, 2e4, length)
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as writer:
        writer.setparams((1, 2, rate, 0, "NONE", ""))
        writer.writeframes(samples.astype("<i2").tobytes())
    return buffer.getvalue()
