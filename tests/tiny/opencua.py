"""A tiny OpenCUA checkpoint: a Qwen2.5-VL encoder, a Qwen2 decoder and a tiktoken vocabulary."""

from tests.tiny import common
from tests.tiny.kimi_vl import TURN_TOKENS, add_bias_shapes, write_vocabulary, zero_control_logits

MEDIA_TOKENS = ["<|media_begin|>", "<|media_content|>", "<|media_end|>", "<|media_placeholder|>"]
CONTROL_TOKENS = [*TURN_TOKENS, *MEDIA_TOKENS]
NUM_SPECIAL_TOKENS = 421

REAL_VISION = {
    "depth": 32,
    "fullatt_block_indexes": [7, 15, 23, 31],
    "hidden_act": "silu",
    "hidden_size": 1280,
    "intermediate_size": 3420,
    "num_heads": 16,
    "out_hidden_size": 3584,
    "patch_size": 14,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "window_size": 112,
}
REAL_DECODER = common.make_decoder_config(
    "qwen2",
    vocab_size=152_064,
    hidden_size=3584,
    intermediate_size=18_944,
    num_hidden_layers=28,
    num_attention_heads=28,
    num_key_value_heads=4,
    max_position_embeddings=128_000,
    rope_theta=1e6,
)
TINY_VISION = REAL_VISION | {
    "depth": 3,
    "fullatt_block_indexes": [1],
    "hidden_size": 32,
    "intermediate_size": 44,
    "num_heads": 2,
    "out_hidden_size": 64,
}
TINY_DECODER = common.make_decoder_config(
    "qwen2", common.NUM_BASE_TOKENS + NUM_SPECIAL_TOKENS, max_position_embeddings=16_384
)


def build_checkpoint(directory):
    tensors = common.make_random_tensors(write_configs(directory, TINY_VISION, TINY_DECODER))
    common.write_weights(directory, zero_control_logits(tensors), num_shards=3)
    return {}


def build_full_width_checkpoint(
    directory, *, decoder_layers=None, encoder_layers=None, device="cpu"
):
    """Write random bfloat16 weights with OpenCUA-7B's sizes. The last block has full attention."""
    vision, decoder = dict(REAL_VISION), dict(REAL_DECODER)
    vision["depth"] = encoder_layers or vision["depth"]
    vision["fullatt_block_indexes"] = list(range(vision["depth"] - 1, -1, -8))
    decoder["num_hidden_layers"] = decoder_layers or decoder["num_hidden_layers"]
    common.write_random_weights(directory, write_configs(directory, vision, decoder), device)
    return {}


def write_configs(directory, vision, decoder):
    """Write every file except the weights. Return the weight shapes."""
    placeholder_id = write_vocabulary(
        directory, MEDIA_TOKENS, decoder["vocab_size"] - NUM_SPECIAL_TOKENS
    )
    config = {
        "model_type": "opencua",
        "media_placeholder_token_id": placeholder_id,
        "pad_token_id": 0,
    }
    config |= {"vision_config": vision, "text_config": decoder}
    common.write_json(directory, "config.json", config)
    preprocessor = {"min_pixels": 3136, "max_pixels": 12_845_056}
    common.write_json(directory, "preprocessor_config.json", preprocessor)
    return get_checkpoint_shapes(config)


def get_checkpoint_shapes(config):
    decoder = config["text_config"]
    tensors = common.get_decoder_shapes(decoder, "language_model.model.", "language_model.lm_head.")
    unused = {"self_attn.rotary_emb.inv_freq": (decoder["head_dim"] // 2,)}
    tensors |= common.repeat_layer_shapes(
        unused, "language_model.model.layers.", decoder["num_hidden_layers"]
    )
    vision = get_vision_shapes(config["vision_config"])
    return tensors | {f"vision_tower.{name}": shape for name, shape in vision.items()}


def get_vision_shapes(config):
    hidden_size, intermediate_size, patch_size = (
        config["hidden_size"],
        config["intermediate_size"],
        config["patch_size"],
    )
    linears = {
        "attn.qkv": (3 * hidden_size, hidden_size),
        "attn.proj": (hidden_size, hidden_size),
        "mlp.gate_proj": (intermediate_size, hidden_size),
        "mlp.up_proj": (intermediate_size, hidden_size),
        "mlp.down_proj": (hidden_size, intermediate_size),
    }
    block = add_bias_shapes(linears) | {
        "norm1.weight": (hidden_size,),
        "norm2.weight": (hidden_size,),
    }
    merger = {
        "merger.mlp.0": (4 * hidden_size, 4 * hidden_size),
        "merger.mlp.2": (config["out_hidden_size"], 4 * hidden_size),
    }
    return {
        "patch_embed.proj.weight": (
            hidden_size,
            3,
            config["temporal_patch_size"],
            patch_size,
            patch_size,
        ),
        **common.repeat_layer_shapes(block, "blocks.", config["depth"]),
        "merger.ln_q.weight": (hidden_size,),
        **add_bias_shapes(merger),
    }
