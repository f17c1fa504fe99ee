"""tiktoken and SentencePiece tokenizers. Added tokens are split off here, before encoding."""

import base64
import re
from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping

from handlers.checkpoint.files import Checkpoint
from handlers.checkpoint.tokenizer import (
    ESCAPE_SENTINEL,
    METASPACE,
    AddedTokenInfo,
    Tokenizer,
    build_trie_regex,
    decode_sentencepiece_token,
    is_tag,
    read_added_tokens,
)
from handlers.errors import CheckpointError

# The tiktoken regex overflows its stack on longer whitespace or non-whitespace runs.
MAX_RUN_CHARS = 25_000

# Serialized `normalizer_spec {add_dummy_prefix: false remove_extra_whitespaces: false}`. Protobuf
# merges fields appended to a message; not every SentencePiece release has a setter for these.
PRESERVE_WHITESPACE_SPEC = bytes.fromhex("1a04 1800 2000")


def load_tiktoken(
    checkpoint: Checkpoint,
    pattern: str,
    num_special_tokens: int,
    allowed_special_tokens: Collection[str] = (),
) -> Tokenizer:
    """Load `tiktoken.model`, pre-tokenized by `pattern`, plus `num_special_tokens` control ids."""
    return _TiktokenTokenizer(checkpoint, pattern, num_special_tokens, allowed_special_tokens)


def load_sentencepiece(
    checkpoint: Checkpoint, allowed_special_tokens: Collection[str] = ()
) -> Tokenizer:
    """Load `tokenizer.model` with the semantics of transformers' slow `LlamaTokenizer`."""
    return _SentencePieceTokenizer(checkpoint, allowed_special_tokens)


class _SlowTokenizer(Tokenizer):
    _bos_ids: tuple[int, ...] = ()

    def __init__(
        self,
        checkpoint: Checkpoint,
        added_tokens: Mapping[str, AddedTokenInfo],
        allowed_special_tokens: Collection[str],
    ) -> None:
        super().__init__(checkpoint, added_tokens, allowed_special_tokens)
        self._added_token_pattern = re.compile(f"({build_trie_regex(added_tokens)})")

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        token_ids = list(self._bos_ids) if add_special_tokens else []
        for index, segment in enumerate(self._added_token_pattern.split(text)):
            if index % 2:
                token_ids.append(self._added_tokens[segment].id)
            elif segment:
                token_ids += self._encode_segment(
                    segment.replace(ESCAPE_SENTINEL, ""), is_first=index == 0
                )
        return token_ids

    def _append_added_tokens(self, token_bytes: list[bytes]) -> list[bytes]:
        added_bytes = {token.id: text.encode() for text, token in self._added_tokens.items()}
        added_ids = range(len(token_bytes), max(added_bytes, default=0) + 1)
        return token_bytes + [added_bytes.get(token_id, b"") for token_id in added_ids]

    @abstractmethod
    def _encode_segment(self, text: str, *, is_first: bool) -> list[int]: ...


class _TiktokenTokenizer(_SlowTokenizer):
    def __init__(
        self,
        checkpoint: Checkpoint,
        pattern: str,
        num_special_tokens: int,
        allowed_special_tokens: Collection[str],
    ) -> None:
        import tiktoken

        fields = checkpoint.require_file("tiktoken.model").read_bytes().split()
        try:
            tokens, ranks = map(base64.b64decode, fields[::2]), map(int, fields[1::2])
            self._ranks = dict(zip(tokens, ranks, strict=True))
        except ValueError as error:
            raise CheckpointError(f"{checkpoint.name}: cannot parse tiktoken.model") from error
        self._encoding = tiktoken.Encoding(
            checkpoint.name, pat_str=pattern, mergeable_ranks=self._ranks, special_tokens={}
        )
        special_ids = range(len(self._ranks), len(self._ranks) + num_special_tokens)
        names = {token_id: f"<|reserved_token_{token_id}|>" for token_id in special_ids}
        names |= {
            token_id: token["content"] for token_id, token in read_added_tokens(checkpoint).items()
        }
        added_tokens = {
            name: AddedTokenInfo(token_id, special=True, control=True)
            for token_id, name in names.items()
        }
        super().__init__(checkpoint, added_tokens, allowed_special_tokens)

    def encode_plain(self, text: str) -> list[int]:
        encode = self._encoding.encode_ordinary
        return [token_id for part in _split_long_runs(text) for token_id in encode(part)]

    def _encode_segment(self, text: str, *, is_first: bool) -> list[int]:
        return self.encode_plain(text)

    def _build_token_bytes(self) -> list[bytes]:
        return self._append_added_tokens(sorted(self._ranks, key=self._ranks.__getitem__))

    def _find_vocab_token_id(self, token: str) -> int | None:
        return self._ranks.get(token.encode())


class _SentencePieceTokenizer(_SlowTokenizer):
    def __init__(self, checkpoint: Checkpoint, allowed_special_tokens: Collection[str]) -> None:
        from sentencepiece import SentencePieceProcessor

        proto = checkpoint.require_file("tokenizer.model").read_bytes()
        try:
            self._model = model = SentencePieceProcessor(model_proto=proto)
        except RuntimeError as error:
            raise CheckpointError(
                f"{checkpoint.name}: tokenizer.model is not a SentencePiece model"
            ) from error
        self._continuation_model = SentencePieceProcessor(
            model_proto=proto + PRESERVE_WHITESPACE_SPEC
        )
        config = checkpoint.read_json("tokenizer_config.json")
        # Legacy mode inserts a dummy prefix space after each added token.
        self._is_legacy = config.get("legacy") is not False
        if config.get("add_bos_token", True) and model.bos_id() >= 0:
            self._bos_ids = (model.bos_id(),)
        added_tokens = {}
        for token_id, token in read_added_tokens(checkpoint).items():
            text, special = token["content"], token.get("special", True)
            added_tokens[text] = AddedTokenInfo(token_id, special, control=special or is_tag(text))
        for token_id in range(len(model)):
            if model.is_control(token_id) or model.is_unknown(token_id):
                added_tokens[model.id_to_piece(token_id)] = AddedTokenInfo(
                    token_id, special=True, control=True
                )
        super().__init__(checkpoint, added_tokens, allowed_special_tokens)

    def encode_plain(self, text: str) -> list[int]:
        token_ids, *remaining_parts = map(self._continuation_model.encode, text.split(METASPACE))
        # Encode a literal U+2581 as byte tokens; otherwise it would decode to a space.
        for part_ids in remaining_parts:
            token_ids += [self._model.piece_to_id(f"<0x{byte:02X}>") for byte in METASPACE.encode()]
            token_ids += part_ids
        return token_ids

    def _encode_segment(self, text: str, *, is_first: bool) -> list[int]:
        return (self._model if is_first or self._is_legacy else self._continuation_model).encode(
            text
        )

    def _build_token_bytes(self) -> list[bytes]:
        pieces = self._model.id_to_piece(list(range(len(self._model))))
        return self._append_added_tokens([decode_sentencepiece_token(piece) for piece in pieces])

    def _find_vocab_token_id(self, token: str) -> int | None:
        token_id = self._model.piece_to_id(token)
        return None if self._model.is_unknown(token_id) else token_id


def _split_long_runs(text: str) -> Iterator[str]:
    start = 0
    if len(text) > MAX_RUN_CHARS:
        for run in re.finditer(r"\s+|\S+", text):
            for end in range(run.start() + MAX_RUN_CHARS, run.end(), MAX_RUN_CHARS):
                yield text[start:end]
                start = end
    yield text[start:]
