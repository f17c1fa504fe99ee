"""A tiny MiniCPM-V checkpoint. A slice has about 4 x 4 patches of 8 pixels and takes 4 tokens."""

from tests.tiny import common

CONTROL_TOKENS = [
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    "<unk>",
    *(f"<{slash}{name}>" for name in ("image", "slice", "image_id") for slash in ("", "/")),
]
GROUNDING_TOKENS = [f"<{slash}{name}>" for name in ("ref", "box", "point") for slash in ("", "/")]
THINKING_TEMPLATE = common.CHATML + (
    "{% if add_generation_prompt and enable_thinking is defined %}"
    "{{ '<think>\n' if enable_thinking else '<think>\n\n</think>\n\n' }}{% endif %}"
)
DECODER_TYPES = {2.6: "qwen2", 4.0: "llama", 4.5: "qwen3"}
VISION_CONFIG = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 80,
    "patch_size": 8,
}
REAL_VISION = {
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
    "image_size": 980,
    "patch_size": 14,
}
REAL_DECODER = {
    "vocab_size": 151748,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 40960,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
}


def build_checkpoint(directory, version=4.5):
    # The resampler's head size is always 128.
    text_config = common.make_decoder_config(
        DECODER_TYPES[version], common.NUM_BASE_TOKENS + 24, hidden_size=128
    )
    write_configs(directory, version, text_config, VISION_CONFIG, num_queries=4, resolution=32)
    tensors = common.make_random_tensors(
        get_tensor_shapes(text_config, VISION_CONFIG, num_queries=4)
    )
    common.write_weights(directory, tensors, num_shards=2)
    return {}


def build_full_width_checkpoint(
    directory, *, decoder_layers=None, encoder_layers=None, device="cpu"
):
    """MiniCPM-V 4.5's sizes, with random weights."""
    text_config, vision_config = (
        common.make_decoder_config("qwen3", **REAL_DECODER),
        dict(REAL_VISION),
    )
    text_config["num_hidden_layers"] = decoder_layers or text_config["num_hidden_layers"]
    vision_config["num_hidden_layers"] = encoder_layers or vision_config["num_hidden_layers"]
    write_configs(
        directory,
        4.5,
        text_config,
        vision_config,
        num_queries=64,
        resolution=448,
        num_base_tokens=151643,
    )
    common.write_random_weights(
        directory, get_tensor_shapes(text_config, vision_config, num_queries=64), device
    )
    return {}


def write_configs(
    directory, version, text_config, vision_config, num_queries, resolution, **tokenizer_kwargs
):
    common.write_tokenizer(
        directory,
        [*CONTROL_TOKENS, *GROUNDING_TOKENS, *(["<s>", "</s>"] if version == 4.0 else [])],
        ["<think>", "</think>"],
        prepend="<s>" if version == 4.0 else None,
        eos_token="<|im_end|>",
        chat_template=THINKING_TEMPLATE if version == 4.5 else common.CHATML,
        **tokenizer_kwargs,
    )
    config = text_config | {
        "model_type": "minicpmv",
        "architectures": ["MiniCPMV"],
        "version": version,
        "query_num": num_queries,
        "drop_vision_last_layer": False,
        "vision_config": vision_config,
    }
    common.write_json(directory, "config.json", config)
    preprocessor_config = {
        "max_slice_nums": 9,
        "scale_resolution": resolution,
        "use_image_id": True,
    }
    common.write_json(directory, "preprocessor_config.json", preprocessor_config)


def get_tensor_shapes(text_config, vision_config, num_queries):
    hidden_size = text_config["hidden_size"]
    resampler = {
        "query": (num_queries, hidden_size),
        "kv_proj.weight": (hidden_size, vision_config["hidden_size"]),
        "attn.in_proj_weight": (3 * hidden_size, hidden_size),
        "attn.in_proj_bias": (3 * hidden_size,),
        "attn.out_proj.weight": (hidden_size, hidden_size),
        "attn.out_proj.bias": (hidden_size,),
        "proj": (hidden_size, hidden_size),
    }
    for norm in ("ln_q", "ln_kv", "ln_post"):
        resampler |= {f"{norm}.weight": (hidden_size,), f"{norm}.bias": (hidden_size,)}
    return (
        common.get_decoder_shapes(text_config, "llm.model.", "llm.lm_head.")
        | common.get_siglip_shapes(vision_config, "vpm.")
        | {f"resampler.{name}": shape for name, shape in resampler.items()}
    )
