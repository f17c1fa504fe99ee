"""A tiny Idefics3 checkpoint: up to 3 x 3 tiles of 32 x 32 pixels, with four tokens each."""

from tests.tiny import common

CONTROL_TOKENS = [
    "<|im_start|>",
    "<end_of_utterance>",
    "<image>",
    "<fake_token_around_image>",
    "<global-img>",
    *(f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)),
]
TEMPLATE = (
    "<|im_start|>{% for message in messages %}"
    "{{ message.role | capitalize }}:{{ '' if message.content[0].type == 'image' else ' ' }}"
    "{% for part in message.content %}{{ part.text if part.type == 'text' else '<image>' }}"
    "{% endfor %}<end_of_utterance>\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
TINY_VISION = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}


def build_checkpoint(directory):
    shapes = write_configs(
        directory, TINY_VISION, {}, common.NUM_BASE_TOKENS, scale_factor=2, longest_edge=96
    )
    common.write_weights(directory, common.make_random_tensors(shapes), num_shards=2)
    return {}


def build_full_width_checkpoint(directory, decoder_layers=1, encoder_layers=2, device="cpu"):
    """Write random weights with the layer sizes of SmolVLM-256M."""
    vision = {
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": encoder_layers,
        "num_attention_heads": 12,
        "image_size": 512,
        "patch_size": 16,
    }
    decoder = {
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": decoder_layers,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "max_position_embeddings": 8192,
    }
    num_base_tokens = 49_280 - len(CONTROL_TOKENS)
    shapes = write_configs(
        directory, vision, decoder, num_base_tokens, scale_factor=4, longest_edge=2048
    )
    common.write_random_weights(directory, shapes, device)
    return {}


def write_configs(directory, vision, decoder, num_base_tokens, *, scale_factor, longest_edge):
    """Write every file except the weights. Return the weight shapes."""
    ids = common.write_tokenizer(
        directory, CONTROL_TOKENS, num_base_tokens=num_base_tokens, eos_token="<end_of_utterance>"
    )
    common.write_json(directory, "chat_template.json", {"chat_template": TEMPLATE})
    text = common.make_decoder_config(vocab_size=num_base_tokens + len(ids), **decoder)
    config = {
        "model_type": "idefics3",
        "image_token_id": ids["<image>"],
        "scale_factor": scale_factor,
        "tie_word_embeddings": False,
        "text_config": text,
        "vision_config": vision,
    }
    common.write_json(directory, "config.json", config)
    preprocessor = {
        "size": {"longest_edge": longest_edge},
        "max_image_size": {"longest_edge": vision["image_size"]},
    }
    common.write_json(directory, "preprocessor_config.json", preprocessor)
    connector_shape = (text["hidden_size"], scale_factor**2 * vision["hidden_size"])
    return (
        common.get_decoder_shapes(text, body_prefix="model.text_model.")
        | common.get_siglip_shapes(vision, "model.vision_model.")
        | {"model.connector.modality_projection.proj.weight": connector_shape}
    )
