"""Fast tokenizers on the `tokenizers` library: tokenizer.json, or vocab.json with merges.txt."""

import json
import re
from collections.abc import Collection
from functools import cached_property
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

from handlers.checkpoint.files import Checkpoint
from handlers.checkpoint.slow_tokenizer import load_sentencepiece
from handlers.checkpoint.tokenizer import (
    ESCAPE_SENTINEL,
    METASPACE,
    AddedTokenInfo,
    Tokenizer,
    decode_sentencepiece_token,
    is_tag,
    read_added_tokens,
    read_named_tokens,
)
from handlers.errors import CheckpointError

QWEN_SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")

# Byte-level BPE vocabularies map unprintable bytes to the code points from U+0100 upward.
UNPRINTABLE_BYTES = dict(enumerate([*range(0x21), *range(0x7F, 0xA1), 0xAD], start=0x100))


def load_tokenizer(
    checkpoint: Checkpoint, allowed_special_tokens: Collection[str] = ()
) -> Tokenizer:
    """Load the tokenizer. Added tokens in `allowed_special_tokens` are not escaped or skipped."""
    if path := checkpoint.find_file("tokenizer.json"):
        try:
            backend = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # `tokenizers` raises a bare `Exception`
            raise CheckpointError(f"{checkpoint.name}: cannot read tokenizer.json") from error
    elif checkpoint.find_file("tokenizer.model"):
        return load_sentencepiece(checkpoint, allowed_special_tokens)
    elif checkpoint.find_file("vocab.json"):
        backend = _load_bpe_backend(checkpoint)
    else:
        raise CheckpointError(
            f"{checkpoint.name} has no tokenizer: expected tokenizer.json, tokenizer.model, "
            "or vocab.json with merges.txt"
        )
    backend.no_truncation()
    backend.no_padding()
    _add_configured_tokens(backend, checkpoint)
    _add_configured_bos(backend, checkpoint)
    return _FastTokenizer(checkpoint, backend, allowed_special_tokens)


class _FastTokenizer(Tokenizer):
    def __init__(
        self,
        checkpoint: Checkpoint,
        backend: tokenizers.Tokenizer,
        allowed_special_tokens: Collection[str],
    ) -> None:
        self._backend = backend
        added_tokens = {}
        for token_id, token in backend.get_added_tokens_decoder().items():
            # Some role tokens are not flagged as special. A tag in the base vocabulary, such as
            # Gemma's `<table>`, is plain text.
            is_added_tag = (
                is_tag(token.content) and backend.model.token_to_id(token.content) is None
            )
            added_tokens[token.content] = AddedTokenInfo(
                token_id, token.special, control=token.special or is_added_tag
            )
        super().__init__(checkpoint, added_tokens, allowed_special_tokens)
        # These normalizers can map a homoglyph or a case variant to a control token.
        self._has_folding_normalizer = bool(
            re.search("NFK|Lowercase|Precompiled", _serialize_component(backend.normalizer))
        )
        self._uses_metaspace = METASPACE in _serialize_component(backend.decoder)

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        backend = (
            self._unescaping_backend
            if self._has_folding_normalizer or ESCAPE_SENTINEL in text
            else self._backend
        )
        return _encode(backend, text, add_special_tokens)

    def encode_plain(self, text: str) -> list[int]:
        metaspace_ids = [
            self._find_vocab_token_id(f"<0x{byte:02X}>") for byte in METASPACE.encode()
        ]
        if not self._uses_metaspace or None in metaspace_ids:
            return _encode(self._plain_backend, text)
        token_ids, *remaining_parts = (
            _encode(self._plain_backend, part) for part in text.split(METASPACE)
        )
        # Encode a literal U+2581 as byte tokens; otherwise it would decode to a space.
        for part_ids in remaining_parts:
            token_ids += [*filter(None, metaspace_ids), *part_ids]
        return token_ids

    @cached_property
    def _unescaping_backend(self) -> tokenizers.Tokenizer:
        """A backend that matches control tokens before normalization removes `ESCAPE_SENTINEL`."""
        original = self._backend
        components = [
            normalizers.Replace(ESCAPE_SENTINEL, ""),
            *filter(_is_not_none, [original.normalizer]),
        ]
        backend = tokenizers.Tokenizer(original.model)
        backend.normalizer = normalizers.Sequence(components)
        backend.pre_tokenizer = original.pre_tokenizer
        backend.post_processor = original.post_processor
        tokens = []
        for _, token in sorted(original.get_added_tokens_decoder().items()):
            flags = {flag: getattr(token, flag) for flag in TOKEN_FLAGS}
            flags["normalized"] &= token.content not in self._control_tokens
            tokens.append(AddedToken(token.content, **flags))
        backend.add_tokens(tokens)
        return backend

    @cached_property
    def _plain_backend(self) -> tokenizers.Tokenizer:
        """A backend without added tokens, prefix spaces or text-changing normalization."""

        def disable_prefix_space(component: dict[str, Any]) -> dict[str, Any]:
            if "prepend_scheme" in component:
                return component | {"prepend_scheme": "never"}
            return (
                component | {"add_prefix_space": False}
                if "add_prefix_space" in component
                else component
            )

        config = {
            "pre_tokenizer": json.loads(
                _serialize_component(self._backend.pre_tokenizer), object_hook=disable_prefix_space
            ),
            "model": {"type": "BPE", "vocab": {}, "merges": []},
        }
        backend = tokenizers.Tokenizer.from_str(json.dumps(config))
        backend.model = self._backend.model
        if METASPACE in _serialize_component(self._backend.normalizer):
            backend.normalizer = normalizers.Replace(" ", METASPACE)
        return backend

    def _build_token_bytes(self) -> list[bytes]:
        backend = self._backend
        is_byte_level = "ByteLevel" in _serialize_component(backend.decoder)
        vocabulary = backend.get_vocab()
        token_bytes = [b""] * (max(vocabulary.values()) + 1)
        for text, token_id in vocabulary.items():
            if self._uses_metaspace:
                token_bytes[token_id] = decode_sentencepiece_token(text)
            elif text in self._added_tokens:
                token_bytes[token_id] = text.encode()
            elif is_byte_level:
                token_bytes[token_id] = _decode_byte_level_token(text)
            else:  # use the text that a second occurrence of the token appends
                once, twice = backend.decode([token_id]), backend.decode([token_id] * 2)
                token_bytes[token_id] = twice[len(once) :].encode()
        return token_bytes

    def _find_vocab_token_id(self, token: str) -> int | None:
        return self._backend.token_to_id(token)


def _load_bpe_backend(checkpoint: Checkpoint) -> tokenizers.Tokenizer:
    files = (str(checkpoint.require_file(name)) for name in ("vocab.json", "merges.txt"))
    backend = tokenizers.Tokenizer(models.BPE.from_file(*files))
    backend.decoder = decoders.ByteLevel()
    config = checkpoint.read_json("tokenizer_config.json")
    if config.get("tokenizer_class", "").startswith("Qwen2"):
        split = pre_tokenizers.Split(tokenizers.Regex(QWEN_SPLIT_PATTERN), "isolated")
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.normalizer = normalizers.NFC()
        backend.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    else:
        prefix_space = config.get("add_prefix_space", False)
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space)
    if backend.token_to_id("<|endoftext|>") is not None:  # GPT-2's config does not list it
        backend.add_special_tokens(["<|endoftext|>"])
    return backend


def _add_configured_tokens(backend: tokenizers.Tokenizer, checkpoint: Checkpoint) -> None:
    """Add the tokens that the config files list but the vocabulary file does not contain."""
    named_tokens = [
        {"content": text, "special": True} for text in read_named_tokens(checkpoint).values()
    ]
    known_tokens = {token.content for token in backend.get_added_tokens_decoder().values()}
    missing_tokens = []
    for token in [*read_added_tokens(checkpoint).values(), *named_tokens]:
        if token["content"] not in known_tokens:
            known_tokens.add(token["content"])
            flags = {flag: token[flag] for flag in TOKEN_FLAGS if flag in token}
            missing_tokens.append(AddedToken(token["content"], **flags))
    if missing_tokens:
        backend.add_tokens(missing_tokens)


def _add_configured_bos(backend: tokenizers.Tokenizer, checkpoint: Checkpoint) -> None:
    """Apply `add_bos_token` if only tokenizer_config.json sets it, as in DeepSeek checkpoints."""
    bos = read_named_tokens(checkpoint).get("bos_token")
    add_bos_token = checkpoint.read_json("tokenizer_config.json").get("add_bos_token")
    if bos and add_bos_token and not _encode(backend, "", add_special_tokens=True):
        backend.post_processor = processors.TemplateProcessing(
            single=[bos, "$A"], special_tokens=[(bos, backend.token_to_id(bos))]
        )


def _encode(
    backend: tokenizers.Tokenizer, text: str, add_special_tokens: bool = False
) -> list[int]:
    # Unlike `encode`, `encode_batch` releases the GIL, so a long prompt does not stall the engine.
    return backend.encode_batch([text], add_special_tokens=add_special_tokens)[0].ids


def _decode_byte_level_token(text: str) -> bytes:
    try:
        return text.translate(UNPRINTABLE_BYTES).encode("latin-1")
    except UnicodeEncodeError:  # the vocabulary stores this token as plain text
        return text.encode()


def _is_not_none(component: Any) -> bool:
    return component is not None


def _serialize_component(component: Any) -> str:
    """Serialize a component of the `tokenizers` pipeline to JSON."""
    return "null" if component is None else component.__getstate__().decode()
