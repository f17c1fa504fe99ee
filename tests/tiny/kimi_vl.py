"""A tiny Kimi-VL checkpoint: MoonViT, a DeepSeek-V3 decoder and a tiktoken vocabulary."""

import base64
from itertools import count, islice, product
from string import ascii_lowercase

from tests.tiny import common

TURN_TOKENS = {
    "[BOS]": 0,
    "[EOS]": 1,
    "<|im_end|>": 2,
    "<|im_user|>": 3,
    "<|im_assistant|>": 4,
    "<|im_system|>": 10,
    "<|im_middle|>": 17,
}
MEDIA_TOKENS = ["<|media_start|>", "<|media_content|>", "<|media_end|>", "<|media_pad|>"]
CONTROL_TOKENS = [*TURN_TOKENS, *MEDIA_TOKENS]
NUM_SPECIAL_TOKENS = 256

TEMPLATE = (
    "{% if messages[0].role != 'system' %}"
    "<|im_system|>system<|im_middle|>You are a helpful assistant<|im_end|>"
    "{% endif %}"
    "{% for message in messages %}"
    "{% if message.role != 'tool' %}<|im_{{ message.role }}|>{% endif %}"
    "{{ message.role }}<|im_middle|>"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ part.text if part.type == 'text' else 'IMAGE' }}"
    "{% endfor %}{% endif %}<|im_end|>"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_assistant|>assistant<|im_middle|>{% endif %}"
)

REAL_VISION = {
    "model_type": "moonvit",
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_attention_heads": 16,
    "num_hidden_layers": 27,
    "patch_size": 14,
    "init_pos_emb_height": 64,
    "init_pos_emb_width": 64,
    "merge_kernel_size": [2, 2],
}
REAL_DECODER = {
    "vocab_size": 163_840,
    "hidden_size": 2048,
    "intermediate_size": 11_264,
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "kv_lora_rank": 512,
    "q_lora_rank": None,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 1,
    "moe_layer_freq": 1,
    "moe_intermediate_size": 1408,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "num_experts_per_tok": 6,
    "n_group": 1,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.446,
    "hidden_act": "silu",
    "attention_bias": False,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 800_000.0,
    "rope_scaling": None,
    "tie_word_embeddings": False,
}
TINY_VISION = REAL_VISION | {
    "hidden_size": 32,
    "intermediate_size": 56,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
    "init_pos_emb_height": 8,
    "init_pos_emb_width": 6,
}
TINY_DECODER = REAL_DECODER | {
    "vocab_size": common.NUM_BASE_TOKENS + NUM_SPECIAL_TOKENS,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 24,
    "moe_intermediate_size": 32,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 8192,
}


def build_checkpoint(directory):
    """Write a checkpoint that defaults to greedy decoding, unlike the published ones."""
    tensors = common.make_random_tensors(write_configs(directory, TINY_VISION, TINY_DECODER))
    common.write_weights(directory, zero_control_logits(tensors), num_shards=2)
    return {}


def build_full_width_checkpoint(
    directory, *, decoder_layers=None, encoder_layers=None, device="cpu"
):
    """Write random bfloat16 weights with Kimi-VL-A3B's sizes."""
    vision, decoder = dict(REAL_VISION), dict(REAL_DECODER)
    vision["num_hidden_layers"] = encoder_layers or vision["num_hidden_layers"]
    decoder["num_hidden_layers"] = decoder_layers or decoder["num_hidden_layers"]
    common.write_random_weights(directory, write_configs(directory, vision, decoder), device)
    return {}


def write_configs(directory, vision, decoder):
    """Write every file except the weights. Return the weight shapes."""
    placeholder_id = write_vocabulary(
        directory, MEDIA_TOKENS, decoder["vocab_size"] - NUM_SPECIAL_TOKENS
    )
    config = {"model_type": "kimi_vl", "media_placeholder_token_id": placeholder_id}
    config |= {"vision_config": vision, "text_config": decoder}
    common.write_json(directory, "config.json", config)
    preprocessor = {"in_token_limit": 4096, "pad_input": True}
    preprocessor |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    common.write_json(directory, "preprocessor_config.json", preprocessor)
    return get_checkpoint_shapes(config)


def write_vocabulary(directory, media_tokens, num_base_tokens):
    """Write the tokenizer and chat template, shared with OpenCUA. Return the placeholder id."""
    begin, content, end, placeholder = media_tokens
    num_added = num_base_tokens - common.NUM_BASE_TOKENS
    offsets = TURN_TOKENS | dict(zip(media_tokens, count(18)))
    ids = common.write_tiktoken(
        directory,
        {token: num_added + offset for token, offset in offsets.items()},
        chat_template=TEMPLATE.replace("IMAGE", f"{begin}image{content}{placeholder}{end}"),
        eos_token="[EOS]",
    )
    words = (f" Q{''.join(letters)}".encode() for letters in product(ascii_lowercase, repeat=4))
    with (directory / "tiktoken.model").open("ab") as file:
        for rank, word in enumerate(islice(words, num_added), common.NUM_BASE_TOKENS):
            file.write(b"%s %d\n" % (base64.b64encode(word), rank))
    common.write_json(directory, "generation_config.json", {"eos_token_id": ids["[EOS]"]})
    return ids[placeholder]


def zero_control_logits(tensors):
    """Zero the logits of special tokens, which dominate a tiny vocabulary and decode to nothing."""
    tensors["language_model.lm_head.weight"][common.NUM_BASE_TOKENS :] = 0
    return tensors


def add_bias_shapes(modules):
    weights = {f"{name}.weight": shape for name, shape in modules.items()}
    return weights | {f"{name}.bias": shape[:1] for name, shape in modules.items()}


def get_checkpoint_shapes(config):
    decoder = get_deepseek_shapes(config["text_config"])
    vision = _get_vision_shapes(config["vision_config"], config["text_config"]["hidden_size"])
    return vision | {f"language_model.{name}": shape for name, shape in decoder.items()}


def _get_vision_shapes(config, out_hidden_size):
    hidden_size, intermediate_size, patch_size = (
        config["hidden_size"],
        config["intermediate_size"],
        config["patch_size"],
    )
    block = {
        "norm0": (hidden_size,),
        "wqkv": (3 * hidden_size, hidden_size),
        "wo": (hidden_size, hidden_size),
    }
    block |= {
        "norm1": (hidden_size,),
        "mlp.fc0": (intermediate_size, hidden_size),
        "mlp.fc1": (hidden_size, intermediate_size),
    }
    modules = common.repeat_layer_shapes(
        block, "vision_tower.encoder.blocks.", config["num_hidden_layers"]
    )
    modules |= {
        "vision_tower.patch_embed.proj": (hidden_size, 3, patch_size, patch_size),
        "vision_tower.encoder.final_layernorm": (hidden_size,),
        "multi_modal_projector.pre_norm": (hidden_size,),
        "multi_modal_projector.linear_1": (4 * hidden_size, 4 * hidden_size),
        "multi_modal_projector.linear_2": (out_hidden_size, 4 * hidden_size),
    }
    table = (config["init_pos_emb_height"], config["init_pos_emb_width"], hidden_size)
    return add_bias_shapes(modules) | {"vision_tower.patch_embed.pos_emb.weight": table}


def get_deepseek_shapes(config):
    hidden_size, num_heads = config["hidden_size"], config["num_attention_heads"]
    kv_lora_rank, v_head_dim = config["kv_lora_rank"], config["v_head_dim"]
    nope_dim, rope_dim = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
    num_experts, expert_size = config["n_routed_experts"], config["moe_intermediate_size"]

    def get_mlp_shapes(prefix, intermediate_size):
        projections = {
            "gate": (intermediate_size, hidden_size),
            "up": (intermediate_size, hidden_size),
            "down": (hidden_size, intermediate_size),
        }
        return {f"{prefix}{name}_proj.weight": shape for name, shape in projections.items()}

    attention = {
        "input_layernorm.weight": (hidden_size,),
        "post_attention_layernorm.weight": (hidden_size,),
        "self_attn.q_proj.weight": (num_heads * (nope_dim + rope_dim), hidden_size),
        "self_attn.kv_a_proj_with_mqa.weight": (kv_lora_rank + rope_dim, hidden_size),
        "self_attn.kv_a_layernorm.weight": (kv_lora_rank,),
        "self_attn.kv_b_proj.weight": (num_heads * (nope_dim + v_head_dim), kv_lora_rank),
        "self_attn.o_proj.weight": (hidden_size, num_heads * v_head_dim),
    }
    dense = get_mlp_shapes("mlp.", config["intermediate_size"])
    sparse = {
        "mlp.gate.weight": (num_experts, hidden_size),
        "mlp.gate.e_score_correction_bias": (num_experts,),
        **get_mlp_shapes("mlp.shared_experts.", config["n_shared_experts"] * expert_size),
        **common.repeat_layer_shapes(get_mlp_shapes("", expert_size), "mlp.experts.", num_experts),
    }
    tensors = {
        "model.embed_tokens.weight": (config["vocab_size"], hidden_size),
        "model.norm.weight": (hidden_size,),
        "lm_head.weight": (config["vocab_size"], hidden_size),
    }
    for index in range(config["num_hidden_layers"]):
        layer = attention | (dense if index < config["first_k_dense_replace"] else sparse)
        tensors |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return tensors
