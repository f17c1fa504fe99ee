"""A Llama checkpoint with the ChatML template."""

from tests.tiny import common

CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
THINK_TOKENS = ["<think>", "</think>"]
FULL_WIDTH_BASE_TOKENS = 128_251  # with the added tokens, the vocabulary size of Llama 3


def build_checkpoint(directory, **config_overrides):
    shapes = write_configs(directory, common.NUM_BASE_TOKENS, **config_overrides)
    common.write_weights(directory, common.make_random_tensors(shapes))
    return {}


def build_full_width_checkpoint(directory, decoder_layers=1, encoder_layers=2, device="cpu"):
    """Write random bf16 weights with the layer sizes of Llama 3 8B."""
    shapes = write_configs(
        directory,
        FULL_WIDTH_BASE_TOKENS,
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=decoder_layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=8192,
    )
    common.write_random_weights(directory, shapes, device)
    return {}


def write_configs(directory, num_base_tokens, **config_overrides):
    """Write the config and tokenizer files, and return the weight shapes."""
    token_ids = common.write_tokenizer(
        directory,
        CONTROL_TOKENS,
        THINK_TOKENS,
        num_base_tokens=num_base_tokens,
        eos_token="<|im_end|>",
        chat_template=common.CHATML,
    )
    config = common.make_decoder_config(
        vocab_size=num_base_tokens + len(token_ids),
        architectures=["LlamaForCausalLM"],
        eos_token_id=token_ids["<|im_end|>"],
        **config_overrides,
    )
    common.write_json(directory, "config.json", config)
    return common.get_decoder_shapes(config)
