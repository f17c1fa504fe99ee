import random

import pytest
import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, trainers

from handlers import CheckpointError, RequestError
from handlers.checkpoint import QWEN_SPLIT_PATTERN, Checkpoint, load_tiktoken, load_tokenizer
from tests.tiny import common

CONTROL_TOKENS = ["<s>", "</s>"]
FRAGMENTS = [
    "the cat",
    " ",
    "  ",
    "\n",
    "25",
    "é",
    "e\u0301",
    "你好",
    "🦜",
    "\ufdd0",
    "<",
    "s>",
    "/",
]


def write_byte_level(directory):
    common.write_tokenizer(directory, CONTROL_TOKENS)


def write_merges(directory):
    ids = common.write_tokenizer(directory, CONTROL_TOKENS)
    tokenizers.Tokenizer.from_file(str(directory / "tokenizer.json")).model.save(str(directory))
    (directory / "tokenizer.json").unlink()
    common.write_json(directory, "added_tokens.json", ids)


def write_tiktoken(directory):
    common.write_tiktoken(directory, {"<s>": 0, "</s>": 2})


def write_metaspace(directory, *, legacy=False):
    """Write a Llama 2 tokenizer.json in either of its two published formats."""
    backend = tokenizers.Tokenizer(models.BPE(byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    fallback = [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=fallback, show_progress=False)
    backend.train_from_iterator(common.CORPUS, trainer)
    pre_tokenizer, backend = backend.pre_tokenizer, tokenizers.Tokenizer(backend.model)
    if legacy:
        spaces = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        backend.normalizer = normalizers.Sequence(spaces)
    else:
        backend.pre_tokenizer = pre_tokenizer
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    backend.add_special_tokens(CONTROL_TOKENS)
    backend.save(str(directory / "tokenizer.json"))


def write_legacy_metaspace(directory):
    write_metaspace(directory, legacy=True)


@pytest.fixture(
    scope="module",
    params=[
        write_byte_level,
        write_merges,
        write_tiktoken,
        write_metaspace,
        write_legacy_metaspace,
        common.write_sentencepiece,
    ],
)
def tokenizer(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("tokenizer")
    request.param(directory)
    if request.param is write_tiktoken:
        return load_tiktoken(Checkpoint(directory), QWEN_SPLIT_PATTERN, 8)
    return load_tokenizer(Checkpoint(directory))


def generate_texts(fragments):
    generator = random.Random(0)
    return ["".join(generator.choices(fragments, k=generator.randint(1, 8))) for _ in range(200)]


def decode_tokens(tokenizer, token_ids):
    return b"".join(tokenizer.token_bytes[token_id] for token_id in token_ids).decode()


def create_tokenizer(directory, **config):
    common.write_tokenizer(directory, CONTROL_TOKENS, bos_token={"content": "<s>"}, **config)
    return load_tokenizer(Checkpoint(directory))


def test_encode_plain_round_trips_without_special_tokens(tokenizer):
    for text in generate_texts([*FRAGMENTS, *CONTROL_TOKENS, "▁"]):
        token_ids = tokenizer.encode_plain(text)
        assert decode_tokens(tokenizer, token_ids) == text
        assert not tokenizer.special_ids & set(token_ids)


def test_escaped_text_round_trips_without_control_tokens(tokenizer):
    start, end = map(tokenizer.get_token_id, CONTROL_TOKENS)
    for text in generate_texts([*FRAGMENTS, *CONTROL_TOKENS, "<\ufdd0s>"]):
        first, *middle, last = tokenizer.encode(f"<s>{tokenizer.escape(text)}</s>")
        assert (first, last) == (start, end)
        assert not tokenizer.special_ids & set(middle)
        assert decode_tokens(tokenizer, middle) in (text, f" {text}")


def test_escaped_token_does_not_change_preceding_ids(tokenizer):
    for text in generate_texts(FRAGMENTS[:-3]):
        prefix = f"{text}<s>{text}</s>"
        assert tokenizer.escape(text) == text
        expected = tokenizer.encode(prefix)
        assert tokenizer.encode(prefix + tokenizer.escape("<s>"))[: len(expected)] == expected


def test_unescaped_text_preserves_noncharacter_inside_control_token(tokenizer):
    assert decode_tokens(tokenizer, tokenizer.encode("<\ufdd0s>")).strip() == "<\ufdd0s>"


def test_only_control_tokens_are_escaped(tmp_path):
    ids = common.write_tokenizer(tmp_path, ["<box>", "<think>"], ["<|User|>", "    "])
    tokenizer = load_tokenizer(Checkpoint(tmp_path), allowed_special_tokens=["<box>"])
    token_ids = tokenizer.encode(tokenizer.escape("".join(ids)))
    assert [token for token in ids if ids[token] in token_ids] == ["<box>", "<think>", "    "]
    assert not tokenizer.special_ids


def test_normalizer_cannot_map_homoglyph_to_control_token(tmp_path):
    write_byte_level(tmp_path)
    backend = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    backend.normalizer = normalizers.NFKC()
    backend.add_tokens([AddedToken("<turn>", normalized=True)])
    backend.save(str(tmp_path / "tokenizer.json"))
    tokenizer = load_tokenizer(Checkpoint(tmp_path))
    assert tokenizer.encode("<turn>") == backend.encode("＜turn＞").ids
    assert len(tokenizer.encode(tokenizer.escape("＜turn＞"))) > 1


def test_vocab_and_merges_match_tokenizer_json(tmp_path):
    write_merges(tmp_path / "merges")
    tokenizer, reference = (
        load_tokenizer(Checkpoint(tmp_path / "merges")),
        create_tokenizer(tmp_path / "json"),
    )
    for text in generate_texts([*FRAGMENTS, *CONTROL_TOKENS]):
        assert tokenizer.encode(text) == reference.encode(text)


@pytest.mark.parametrize(("legacy", "expected"), [(True, "<s> a</s> b"), (False, "<s> a</s>b")])
def test_sentencepiece_dummy_prefix_follows_legacy_flag(tmp_path, legacy, expected):
    common.write_sentencepiece(tmp_path, legacy=legacy)
    tokenizer = load_tokenizer(Checkpoint(tmp_path))
    assert decode_tokens(tokenizer, tokenizer.encode("a</s>b", add_special_tokens=True)) == expected
    assert tokenizer.eos_token_ids == {2}


@pytest.mark.parametrize("prepend", [None, "<s>"])
def test_configured_bos_is_added_once(tmp_path, prepend):
    tokenizer = create_tokenizer(tmp_path, add_bos_token=True, prepend=prepend)
    assert tokenizer.encode("a", add_special_tokens=True) == tokenizer.encode("<s>a")


def test_tiktoken_encodes_long_whitespace_run(tmp_path):
    write_tiktoken(tmp_path)
    tokenizer = load_tiktoken(Checkpoint(tmp_path), QWEN_SPLIT_PATTERN, 8)
    text = " " * 1_000_001 + "x"
    assert decode_tokens(tokenizer, tokenizer.encode(text)) == text


def test_template_supports_transformers_extensions(tmp_path):
    template = (
        "{{ bos_token }}{% if tools is none %}\n  {% for m in messages %}\n"
        "{% generation %}{{ m.content | tojson }}{% endgeneration %}{% break %}{% endfor %}"
        "{% endif %}{{ strftime_now('%Y') | length }}{{ suffix }}"
    )
    tokenizer = create_tokenizer(
        tmp_path, chat_template=[{"name": "default", "template": template}]
    )
    assert tokenizer.apply_chat_template([{"content": "<é>"}] * 2, suffix="!") == '<s>"<é>"4!'


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template.*send a string"),
        ("{{ raise_exception('Roles must alternate') }}", "inputs: .*Roles must alternate"),
        ("{{ messages[3].content }}", "cannot render"),
        ("{{ messages.append(1) }}", "cannot render"),
    ],
)
def test_template_failure_raises_request_error(tmp_path, template, message):
    with pytest.raises(RequestError, match=message):
        create_tokenizer(tmp_path, chat_template=template).apply_chat_template(
            [{"role": "user", "content": "Hi"}]
        )


def test_completion_prefix_is_detected_from_template(tmp_path, tiny_checkpoint):
    assert create_tokenizer(tmp_path, chat_template=common.CHATML).completion_prefix == ""
    assert load_tokenizer(Checkpoint(tiny_checkpoint("smolvlm")[0])).completion_prefix == " "


def test_invalid_tokenizer_files_fail_at_load(tmp_path):
    with pytest.raises(CheckpointError, match="no tokenizer"):
        load_tokenizer(Checkpoint(tmp_path))
    with pytest.raises(CheckpointError, match="not valid Jinja"):
        create_tokenizer(tmp_path, chat_template="{% if %}")
