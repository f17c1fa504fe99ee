"""Shared builders for the tiny checkpoints: decoder weights, tokenizers and media."""

import base64
import io
import json
import math
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import tokenizers
import torch
from PIL import Image
from safetensors.torch import save_file
from tokenizers import AddedToken, decoders, models, pre_tokenizers, processors, trainers

from handlers.checkpoint.fast_tokenizer import UNPRINTABLE_BYTES

NUM_BASE_TOKENS = 384  # size of the trained vocabularies; added tokens get the ids after it
SHARD_BYTES = 2**31
COPY_CHUNK_BYTES = 2**23  # small enough for malloc to reuse one host buffer
INDEX_FILE = "model.safetensors.index.json"
CORPUS = [
    "You are a helpful assistant. The user and the system describe what is in this image.",
    "Is the cat on the table? Yes, there is a red cat and a blue dog; no, there are three birds.",
    "Click the button, then type your name and answer the question about the picture or the video.",
    'Count from 1 to 10:\n\n{"name": "green circle", "size": 25, "visible": true}',
    "Café naïve über 你好 世界 🙂",
]
CHATML = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_json(directory, name, value):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / name).write_text(json.dumps(value))


def edit_json(directory, name, **overrides):
    write_json(directory, name, json.loads((directory / name).read_text()) | overrides)


# Tensors


def make_decoder_config(model_type="llama", vocab_size=NUM_BASE_TOKENS, **overrides):
    return {
        "model_type": model_type,
        "vocab_size": vocab_size,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": overrides.get("hidden_size", 64) // overrides.get("num_attention_heads", 4),
        "hidden_act": "silu",
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
    } | overrides


def get_decoder_shapes(config, body_prefix="model.", head_prefix="lm_head."):
    """Return the tensor shapes of a Llama, Mistral, Qwen2 or Qwen3 decoder."""
    hidden_size, intermediate_size = config["hidden_size"], config["intermediate_size"]
    head_dim = config["head_dim"]
    q_size = config["num_attention_heads"] * head_dim
    kv_size = config["num_key_value_heads"] * head_dim
    layer = {
        "input_layernorm.weight": (hidden_size,),
        "post_attention_layernorm.weight": (hidden_size,),
        "self_attn.o_proj.weight": (hidden_size, q_size),
        "mlp.gate_proj.weight": (intermediate_size, hidden_size),
        "mlp.up_proj.weight": (intermediate_size, hidden_size),
        "mlp.down_proj.weight": (hidden_size, intermediate_size),
    }
    for name, out_features in {"q": q_size, "k": kv_size, "v": kv_size}.items():
        layer[f"self_attn.{name}_proj.weight"] = (out_features, hidden_size)
        if config["model_type"] == "qwen2":
            layer[f"self_attn.{name}_proj.bias"] = (out_features,)
    if config["model_type"] == "qwen3":
        layer |= {f"self_attn.{name}_norm.weight": (head_dim,) for name in "qk"}
    shapes = {
        f"{body_prefix}embed_tokens.weight": (config["vocab_size"], hidden_size),
        f"{body_prefix}norm.weight": (hidden_size,),
    } | repeat_layer_shapes(layer, f"{body_prefix}layers.", config["num_hidden_layers"])
    if not config["tie_word_embeddings"]:
        shapes[f"{head_prefix}weight"] = (config["vocab_size"], hidden_size)
    return shapes


def get_siglip_shapes(config, prefix):
    """Return the tensor shapes of a SigLIP vision encoder without the pooling head."""
    hidden_size, intermediate_size = config["hidden_size"], config["intermediate_size"]
    patch_size = config["patch_size"]
    layer = {"layer_norm1": (hidden_size,), "layer_norm2": (hidden_size,)}
    for name in ("q", "k", "v", "out"):
        layer[f"self_attn.{name}_proj"] = (hidden_size, hidden_size)
    layer["mlp.fc1"] = (intermediate_size, hidden_size)
    layer["mlp.fc2"] = (hidden_size, intermediate_size)
    modules = repeat_layer_shapes(layer, "encoder.layers.", config["num_hidden_layers"])
    modules["embeddings.patch_embedding"] = (hidden_size, 3, patch_size, patch_size)
    modules["post_layernorm"] = (hidden_size,)
    num_positions = (config["image_size"] // patch_size) ** 2
    shapes = {f"{prefix}embeddings.position_embedding.weight": (num_positions, hidden_size)}
    for name, shape in modules.items():
        shapes |= {f"{prefix}{name}.weight": shape, f"{prefix}{name}.bias": shape[:1]}
    return shapes


def repeat_layer_shapes(layer, prefix, num_layers):
    return {
        f"{prefix}{i}.{name}": shape for i in range(num_layers) for name, shape in layer.items()
    }


def make_random_tensors(shapes, seed=0, device="cpu"):
    """Return weights scaled so that activations stay near 1 and all prompt tokens affect logits."""
    tensors = {}
    for name, shape in shapes.items():
        generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()) + seed)
        noise = torch.randn(tuple(shape), generator=generator, device=device)
        if name.endswith("bias"):
            tensors[name] = 0.1 * noise
        elif len(shape) == 1:
            tensors[name] = 1 + 0.1 * noise
        elif "embed_tokens" in name:
            tensors[name] = noise
        else:
            gain = 3 if "lm_head" in name else 1
            tensors[name] = noise * gain / math.sqrt(math.prod(shape[1:]))
    return tensors


def write_weights(directory, tensors, num_shards=1):
    directory.mkdir(parents=True, exist_ok=True)
    if num_shards == 1:
        save_file(tensors, directory / "model.safetensors", {"format": "pt"})
        return
    weight_map = {name: f"model-{i % num_shards}.safetensors" for i, name in enumerate(tensors)}
    for file in set(weight_map.values()):
        shard = {name: tensor for name, tensor in tensors.items() if weight_map[name] == file}
        save_file(shard, directory / file, {"format": "pt"})
    write_json(directory, INDEX_FILE, {"metadata": {}, "weight_map": weight_map})


def write_random_weights(directory, shapes, device="cpu"):
    """Write full-size bf16 weights generated on `device`. A GPU generates shards in parallel."""
    shards, num_bytes = {}, 0
    for name, shape in shapes.items():
        shards.setdefault(f"model-{num_bytes // SHARD_BYTES}.safetensors", {})[name] = shape
        num_bytes += 2 * math.prod(shape)
    weight_map = {name: file for file, names in shards.items() for name in names}
    write_json(directory, INDEX_FILE, {"metadata": {}, "weight_map": weight_map})
    with ThreadPoolExecutor(1 if device == "cpu" else 8) as pool:
        list(
            pool.map(
                lambda file: _write_random_shard(directory / file, shards[file], device), shards
            )
        )


def _write_random_shard(path, shapes, device):
    """Stream a safetensors file one tensor at a time; `save_file` needs all of them in memory."""
    header, offset = {"__metadata__": {"format": "pt"}}, 0
    for name, shape in shapes.items():
        end = offset + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": list(shape), "data_offsets": [offset, end]}
        offset = end
    encoded_header = json.dumps(header).encode()
    encoded_header += b" " * (-len(encoded_header) % 8)
    with path.open("wb") as file:
        file.write(len(encoded_header).to_bytes(8, "little") + encoded_header)
        for name, shape in shapes.items():
            tensor = make_random_tensors({name: shape}, device=device)[name].bfloat16()
            for chunk in tensor.flatten().view(torch.uint8).split(COPY_CHUNK_BYTES):
                file.write(chunk.cpu().numpy())


# Tokenizers


@cache
def _train_bpe():
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=NUM_BASE_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(CORPUS, trainer)
    assert backend.get_vocab_size() == NUM_BASE_TOKENS
    return backend.to_str()


def write_tokenizer(
    directory,
    special_tokens,
    non_special_tokens=(),
    *,
    prepend=None,
    num_base_tokens=NUM_BASE_TOKENS,
    **config,
):
    """Write a byte-level tokenizer.json and its config, and return the ids of the added tokens.

    `prepend` is the BOS token that `add_special_tokens=True` inserts. Filler tokens pad
    the vocabulary to `num_base_tokens`.
    """
    state = json.loads(_train_bpe())
    state["model"]["vocab"] |= {f"Ġw{i}": i for i in range(NUM_BASE_TOKENS, num_base_tokens)}
    backend = tokenizers.Tokenizer.from_str(json.dumps(state))
    backend.add_special_tokens(list(special_tokens))
    backend.add_tokens([AddedToken(token, normalized=False) for token in non_special_tokens])
    token_ids = {
        token: backend.token_to_id(token) for token in (*special_tokens, *non_special_tokens)
    }
    if prepend:
        backend.post_processor = processors.TemplateProcessing(
            single=[prepend, "$A"], special_tokens=[(prepend, token_ids[prepend])]
        )
    config = {"tokenizer_class": "PreTrainedTokenizerFast"} | config
    write_json(directory, "tokenizer_config.json", config)
    backend.save(str(directory / "tokenizer.json"))
    return token_ids


def write_tiktoken(directory, offsets, **config):
    """Write tiktoken.model and its config, and return the ids of the special tokens.

    `offsets` maps each special token to its id minus NUM_BASE_TOKENS.
    """
    token_ids = {token: NUM_BASE_TOKENS + offset for token, offset in offsets.items()}
    added_tokens = {
        token_id: {"content": token, "special": True} for token, token_id in token_ids.items()
    }
    write_json(directory, "tokenizer_config.json", {"added_tokens_decoder": added_tokens} | config)
    lines = [
        b"%s %d\n" % (base64.b64encode(token.translate(UNPRINTABLE_BYTES).encode("latin-1")), rank)
        for token, rank in json.loads(_train_bpe())["model"]["vocab"].items()
    ]
    (directory / "tiktoken.model").write_bytes(b"".join(lines))
    return token_ids


def write_sentencepiece(directory, **config):
    """Write a Llama-style tokenizer.model: `<unk>` is 0, `<s>` 1, `</s>` 2, then byte tokens."""
    import sentencepiece

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=NUM_BASE_TOKENS,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
    )
    defaults = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "legacy": False}
    write_json(directory, "tokenizer_config.json", defaults | config)
    (directory / "tokenizer.model").write_bytes(model.getvalue())


# Media


def make_image(width=64, height=48, seed=0):
    """Return a smooth random color gradient that depends on `seed`."""
    grid = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    return Image.fromarray(grid).resize((width, height), Image.Resampling.BICUBIC)


def encode_png(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def encode_video(num_frames=12, fps=6, size=(64, 48), seed=0):
    """Return the bytes of an MP4 file whose frames are all distinct."""
    import av

    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("mpeg4", rate=fps)
        stream.cctx.width, stream.cctx.height = size
        for index in range(num_frames):
            frame = av.VideoFrame.from_image(make_image(*size, seed=1000 * seed + index))
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


def to_data_url(data, media_type="image/png"):
    """Encode bytes or a PIL image as a data URL."""
    data = encode_png(data) if isinstance(data, Image.Image) else data
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def make_image_part(width=64, height=48, seed=0):
    return {"type": "image_url", "image_url": {"url": to_data_url(make_image(width, height, seed))}}


def make_video_part(**options):
    return {
        "type": "video_url",
        "video_url": {"url": to_data_url(encode_video(**options), "video/mp4")},
    }


def make_user_message(*parts):
    """Return a user message made of strings and media content parts."""
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"role": "user", "content": content}
