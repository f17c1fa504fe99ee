"""Tiny random models of each architecture, as transformers builds and runs them."""

import torch
import transformers

from tests.tiny import common

STOP_ID = common.NUM_BASE_TOKENS
VOCAB_SIZE = STOP_ID + 2
LONGROPE = {
    "rope_type": "longrope",
    "factor": 4096 / 24,
    "short_factor": [1 + index / 10 for index in range(8)],
    "long_factor": [2.0 + index for index in range(8)],
}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
DEEPSEEK = {
    "num_key_value_heads": 4,
    "q_lora_rank": None,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 12,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 24,
    "n_routed_experts": 8,
    "n_shared_experts": 2,
    "num_experts_per_tok": 2,
    "routed_scaling_factor": 2.446,
    "n_group": 1,
    "topk_group": 1,
}
NATIVE_MODELS = {
    "llama": ("llama", {}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "biased": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama3": ("llama", {"rope_scaling": LLAMA3}),
    "longrope": ("llama", {"rope_scaling": LONGROPE, "original_max_position_embeddings": 24}),
    "mistral": ("mistral", {"sliding_window": 10}),
    "qwen2": ("qwen2", {}),
    "qwen2_window": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 10, "max_window_layers": 0},
    ),
    "qwen3": ("qwen3", {"head_dim": 24, "num_attention_heads": 6}),
    "deepseek": ("deepseek_v3", DEEPSEEK),
}
TRANSFORMERS_MODELS = {
    "gpt2": ("gpt2", {}),
    "linear_rope": ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
    "gemma2": ("gemma2", {"sliding_window": 10, "head_dim": 16}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "mamba": ("mamba", {}),
}


def get_config(name):
    model_type, overrides = (NATIVE_MODELS | TRANSFORMERS_MODELS)[name]
    config = common.make_decoder_config(
        model_type, VOCAB_SIZE, eos_token_id=STOP_ID, pad_token_id=0
    )
    del config["head_dim"]
    return config | {"bos_token_id": None} | overrides


def build_checkpoint(directory, name):
    """Save the checkpoint, and return transformers' model."""
    settings = transformers.AutoConfig.for_model(**get_config(name))
    model = transformers.AutoModelForCausalLM.from_config(settings).eval().requires_grad_(False)
    parameters = dict(model.named_parameters())
    tensors = common.make_random_tensors({key: value.shape for key, value in parameters.items()})
    for key, value in parameters.items():
        value.copy_(tensors[key] * (0.2 if "embed_tokens" in key else 1))
    model.save_pretrained(directory)
    common.write_tokenizer(directory, ["<|im_end|>", "<|im_start|>"], chat_template=common.CHATML)
    return model


def generate_reference_ids(model, prompt_ids, **settings):
    ids = torch.tensor([prompt_ids])
    output = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **settings)
    rows = output[:, len(prompt_ids) :].tolist()
    return [row[: row.index(STOP_ID) + 1] if STOP_ID in row else row for row in rows]


def compute_reference_logprobs(model, prompt_ids, completion_ids):
    logits = model(torch.tensor([[*prompt_ids, *completion_ids]]), use_cache=False).logits[0]
    rows = logits[len(prompt_ids) - 1 : -1].log_softmax(-1)
    return rows[range(len(completion_ids)), list(completion_ids)].tolist()
