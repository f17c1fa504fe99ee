"""The random checkpoints of `benchmarks.gpu`: Llama-3-8B-size text and OpenCUA-7B-size vision."""

import json
import shutil
from pathlib import Path

from huggingface_hub import snapshot_download

from tests.tiny import common, opencua, text

TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
NUM_TEXT_LAYERS = 32


def build_checkpoint(kind: str, directory: Path, tokenizer: str, tiny: bool) -> None:
    """Build the `kind` checkpoint. `directory` appears only when the checkpoint is complete."""
    staging_directory = directory.with_suffix(".partial")
    shutil.rmtree(staging_directory, ignore_errors=True)
    staging_directory.mkdir(parents=True)
    if kind == "text":
        _build_text_checkpoint(staging_directory, resolve_tokenizer(tokenizer), tiny)
    elif tiny:
        opencua.build_checkpoint(staging_directory)
    else:
        opencua.build_full_width_checkpoint(staging_directory, device="cuda")
    zero_special_token_logits(staging_directory)
    staging_directory.rename(directory)


def resolve_tokenizer(tokenizer: str) -> Path:
    """Return the directory that holds the files of `tokenizer`, a Hub id or a directory."""
    if Path(tokenizer).is_dir():
        return Path(tokenizer)
    return Path(snapshot_download(tokenizer, allow_patterns=TOKENIZER_FILES))


def install_tokenizer(source_directory: Path, directory: Path) -> None:
    """Replace the tokenizer in `directory` with a BPE one, padded to the model's `vocab_size`.

    The padding tokens have no merges, so prompts encode as they do with the original tokenizer.
    """
    vocab_size = _read_json(directory / "config.json")["vocab_size"]
    tokenizer = _read_json(source_directory / "tokenizer.json")
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    used_ids = set(vocabulary.values())
    if max(used_ids) >= vocab_size:
        raise ValueError(
            f"--tokenizer: token id {max(used_ids)} is out of range for vocab_size={vocab_size}"
        )
    vocabulary |= {f"Ġpad{index}": index for index in range(vocab_size) if index not in used_ids}
    common.write_json(directory, "tokenizer.json", tokenizer)

    # The generic class uses tokenizer.json as it is; a model's own class may rebuild its pipeline.
    config = _read_json(source_directory / "tokenizer_config.json")
    config |= {"tokenizer_class": "PreTrainedTokenizerFast", "vocab_size": vocab_size}
    if (template_path := source_directory / "chat_template.jinja").exists():
        config["chat_template"] = template_path.read_text()
    common.write_json(directory, "tokenizer_config.json", config)
    common.edit_json(directory, "config.json", eos_token_id=vocabulary[config["eos_token"]])


def zero_special_token_logits(directory: Path) -> None:
    """Zero the LM head's rows for the stop and other special tokens, in place.

    Other logits have mean 0 and standard deviation 3, so neither greedy decoding nor the
    workloads' top-p sampling selects a logit of 0. A constraint can still force a stop token.
    """
    added_tokens = _read_json(directory / "tokenizer_config.json").get("added_tokens_decoder", {})
    token_ids = set(map(int, added_tokens))
    if (eos_token_id := _read_json(directory / "config.json").get("eos_token_id")) is not None:
        token_ids.add(eos_token_id)
    weight_map = _read_json(directory / common.INDEX_FILE)["weight_map"]
    [name] = [name for name in weight_map if name.endswith("lm_head.weight")]
    with (directory / weight_map[name]).open("r+b") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        entry = json.loads(file.read(header_bytes))[name]
        start, end = entry["data_offsets"]
        row_bytes = (end - start) // entry["shape"][0]
        for token_id in token_ids:
            file.seek(8 + header_bytes + start + token_id * row_bytes)
            file.write(bytes(row_bytes))


def _build_text_checkpoint(directory: Path, tokenizer_directory: Path, tiny: bool) -> None:
    if tiny:
        shapes = text.write_configs(directory, text.FULL_WIDTH_BASE_TOKENS)
        common.write_random_weights(directory, shapes)
    else:
        text.build_full_width_checkpoint(directory, decoder_layers=NUM_TEXT_LAYERS, device="cuda")
    common.edit_json(directory, "config.json", torch_dtype="bfloat16")
    install_tokenizer(tokenizer_directory, directory)


def _read_json(path: Path) -> dict:
    return json.loads(path.read_text())
