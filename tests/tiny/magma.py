"""A tiny Magma checkpoint. A 64-pixel crop has a 2 x 2 feature map and takes 6 tokens."""

from tests.tiny import common

CONTROL_TOKENS = [
    "<|begin_of_text|>",
    "<|end_of_text|>",
    "<|start_header_id|>",
    "<|end_header_id|>",
    "<|eot_id|>",
    "<image>",
    "<image_start>",
    "<image_end>",
]
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "<|start_header_id|>{{ message.role }}<|end_header_id|>\n\n"
    "{{ message.content | trim }}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' }}"
    "{% endif %}"
)
TRUNK_PREFIX = "vision_tower.clip_vision_model.trunk."
REAL_DEPTHS = (3, 4, 30, 3)
REAL_HIDDEN_SIZES = (384, 768, 1536, 3072)
REAL_DECODER = {
    "vocab_size": 128261,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
}


def build_checkpoint(directory):
    text_config = common.make_decoder_config(
        vocab_size=common.NUM_BASE_TOKENS + len(CONTROL_TOKENS)
    )
    write_configs(directory, text_config, crop_size=64)
    tensors = common.make_random_tensors(
        get_tensor_shapes(text_config, (1, 1, 2, 1), (8, 16, 24, 32))
    )
    common.write_weights(directory, tensors, num_shards=2)
    return {}


def build_full_width_checkpoint(
    directory, *, decoder_layers=None, encoder_layers=None, device="cpu"
):
    """Magma-8B's sizes with random weights. Each of the four stages keeps at least one block."""
    text_config = common.make_decoder_config(**REAL_DECODER)
    text_config["num_hidden_layers"] = decoder_layers or text_config["num_hidden_layers"]
    depth_ratio = (encoder_layers or sum(REAL_DEPTHS)) / sum(REAL_DEPTHS)
    depths = [max(round(depth * depth_ratio), 1) for depth in REAL_DEPTHS]
    write_configs(directory, text_config, crop_size=512, num_base_tokens=128000)
    common.write_random_weights(
        directory, get_tensor_shapes(text_config, depths, REAL_HIDDEN_SIZES), device
    )
    return {}


def write_configs(directory, text_config, crop_size, **tokenizer_kwargs):
    bos, eos = "<|begin_of_text|>", "<|eot_id|>"
    tokenizer_config = {"bos_token": bos, "eos_token": eos, "chat_template": CHAT_TEMPLATE}
    token_ids = common.write_tokenizer(
        directory, CONTROL_TOKENS, prepend=bos, **tokenizer_config, **tokenizer_kwargs
    )
    config = {
        "model_type": "magma",
        "architectures": ["MagmaForCausalLM"],
        "image_token_index": token_ids["<image>"],
        "mm_use_image_start_end": True,
        "text_config": text_config
        | {"bos_token_id": token_ids[bos], "eos_token_id": token_ids[eos]},
        "vision_config": {"img_anyres_strategy": "crop", "mm_projector_type": "mlp2x_gelu"},
    }
    common.write_json(directory, "config.json", config)
    preprocessor_config = {"base_img_size": crop_size, "num_crops": 4}
    common.write_json(directory, "preprocessor_config.json", preprocessor_config)


def get_tensor_shapes(text_config, depths, hidden_sizes):
    hidden_size = text_config["hidden_size"]
    shapes = common.get_decoder_shapes(
        text_config, "language_model.model.", "language_model.lm_head."
    )
    shapes["multi_modal_projector.row_seperator"] = (1, 1, hidden_size)
    modules = {
        "multi_modal_projector.proj.0": (hidden_size, hidden_sizes[-1]),
        "multi_modal_projector.proj.2": (hidden_size, hidden_size),
        f"{TRUNK_PREFIX}stem.0": (hidden_sizes[0], 3, 4, 4),
        f"{TRUNK_PREFIX}stem.1": (hidden_sizes[0],),
    }
    for index, (depth, stage_size) in enumerate(zip(depths, hidden_sizes, strict=True)):
        stage = f"{TRUNK_PREFIX}stages.{index}."
        if index:
            modules[f"{stage}downsample.0"] = (hidden_sizes[index - 1],)
            modules[f"{stage}downsample.1"] = (stage_size, hidden_sizes[index - 1], 2, 2)
        block = {"conv_dw": (stage_size, 1, 7, 7), "norm": (stage_size,)}
        block |= {"mlp.fc1": (4 * stage_size, stage_size), "mlp.fc2": (stage_size, 4 * stage_size)}
        modules |= common.repeat_layer_shapes(block, f"{stage}blocks.", depth)
        shapes |= common.repeat_layer_shapes({"gamma": (stage_size,)}, f"{stage}blocks.", depth)
    for name, shape in modules.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return shapes
