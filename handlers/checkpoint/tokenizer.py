"""The `Tokenizer` interface, and escaping of control tokens in message text."""

import re
import secrets
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from handlers.checkpoint.files import Checkpoint
from handlers.checkpoint.template import load_template
from handlers.errors import CheckpointError, RequestError

# `escape` inserts this into a control token, and `encode` removes it after matching the unescaped
# control tokens. It is a random sequence of Unicode noncharacters, so client text is never removed.
ESCAPE_SENTINEL = "".join(map(chr, secrets.SystemRandom().sample(range(0xFDD0, 0xFDF0), 6)))

ALWAYS_ALLOWED_TOKENS = ("<think>", "</think>")
TOKEN_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
METASPACE = "▁"  # U+2581, which represents a space in SentencePiece vocabularies


@dataclass(frozen=True)
class AddedTokenInfo:
    """A token that is matched as a whole, before the surrounding text is tokenized."""

    id: int
    special: bool  # skipped when decoding a completion
    control: bool  # escaped in message text


class Tokenizer(ABC):
    """A thread-safe tokenizer with an optional chat template."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        added_tokens: Mapping[str, AddedTokenInfo],
        allowed_special_tokens: Collection[str],
    ) -> None:
        self._added_tokens = added_tokens
        reserved = {
            text: added_tokens[text]
            for text in added_tokens.keys() - {*allowed_special_tokens, *ALWAYS_ALLOWED_TOKENS}
        }
        self.special_ids = frozenset(token.id for token in reserved.values() if token.special)
        self._control_tokens = {
            text for text, token in reserved.items() if token.control and text[1:]
        }
        self._control_start_pattern = re.compile(
            f"(?={build_trie_regex(self._control_tokens)})(.)", re.DOTALL
        )
        named_tokens = read_named_tokens(checkpoint)
        eos_id = (
            self.find_token_id(named_tokens["eos_token"]) if "eos_token" in named_tokens else None
        )
        self.eos_token_ids = frozenset(() if eos_id is None else [eos_id])
        self._template = load_template(checkpoint, named_tokens)

    @cached_property
    def token_bytes(self) -> list[bytes]:
        """The bytes that each token id decodes to in the middle of a text."""
        return self._build_token_bytes()

    @property
    def has_template(self) -> bool:
        return self._template is not None

    @cached_property
    def completion_prefix(self) -> str:
        return self._template.detect_completion_prefix() if self._template else ""

    def find_token_id(self, token: str) -> int | None:
        return (
            self._added_tokens[token].id
            if token in self._added_tokens
            else self._find_vocab_token_id(token)
        )

    def get_token_id(self, token: str) -> int:
        token_id = self.find_token_id(token)
        if token_id is None:
            raise CheckpointError(f"token {token} is not in the tokenizer's vocabulary")
        return token_id

    def escape(self, text: str) -> str:
        """Escape the control tokens in `text`, so that `encode` tokenizes them as plain text."""
        return self._control_start_pattern.sub(rf"\1{ESCAPE_SENTINEL}", text)

    @abstractmethod
    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """Tokenize `text`, mapping unescaped control tokens to their ids."""

    @abstractmethod
    def encode_plain(self, text: str) -> list[int]:
        """Return ids that decode to exactly `text`, without control tokens or a dummy prefix."""

    def apply_chat_template(
        self,
        messages: Sequence[Mapping[str, Any]],
        add_generation_prompt: bool = True,
        **variables: Any,
    ) -> str:
        if self._template is None:
            raise RequestError(
                "inputs: this model has no chat template, so it does not accept messages; send a "
                "string prompt"
            )
        variables["add_generation_prompt"] = add_generation_prompt
        return self._template.render(messages, **variables)

    @abstractmethod
    def _build_token_bytes(self) -> list[bytes]: ...

    @abstractmethod
    def _find_vocab_token_id(self, token: str) -> int | None: ...


def read_named_tokens(checkpoint: Checkpoint) -> dict[str, str]:
    """Read the named special tokens (`bos_token`, `eos_token`, ...) that chat templates use."""
    named_tokens = {}
    for filename in ("special_tokens_map.json", "tokenizer_config.json"):
        config = checkpoint.read_json(filename)
        for key in (f"{role}_token" for role in TOKEN_ROLES):
            if token := config.get(key):
                named_tokens[key] = token["content"] if isinstance(token, dict) else token
    return named_tokens


def read_added_tokens(checkpoint: Checkpoint) -> dict[int, dict[str, Any]]:
    """Read the added tokens from the config files, in ascending id order."""
    legacy_ids = checkpoint.read_json("added_tokens.json")
    tokens = {token_id: {"content": text, "special": True} for text, token_id in legacy_ids.items()}
    decoder = checkpoint.read_json("tokenizer_config.json").get("added_tokens_decoder", {})
    tokens |= {int(token_id): token for token_id, token in decoder.items()}
    return dict(sorted(tokens.items()))


def is_tag(text: str) -> bool:
    """Distinguish role and media tokens from added words and whitespace runs."""
    return text.startswith(("<", "[")) and text.endswith((">", "]"))


def decode_sentencepiece_token(piece: str) -> bytes:
    if re.fullmatch(r"<0x[0-9A-F]{2}>", piece):
        return bytes.fromhex(piece[3:5])
    return piece.replace(METASPACE, " ").encode()


def build_trie_regex(texts: Iterable[str]) -> str:
    """Build a longest-match regex for `texts`, nested as a trie to scale to thousands of them."""
    suffixes = defaultdict(list)
    for text in texts:
        suffixes[text[:1]].append(text[1:])
    branches = [re.escape(head) + build_trie_regex(rest) for head, rest in suffixes.items() if head]
    if "" in suffixes:
        branches.append("")
    if len(branches) == 1:
        return branches[0]
    return f"(?:{'|'.join(branches)})" if branches else "(?!)"
