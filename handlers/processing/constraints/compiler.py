"""Compiles a request's constraint into a token matcher or a list of choices to score."""

import hashlib
import json
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING

from handlers.checkpoint import Tokenizer
from handlers.errors import RequestError
from handlers.memory_budget import MemoryBudget
from handlers.processing.constraints.cache import Constraint, ConstraintCache
from handlers.processing.constraints.parsers import LeadingSpaceParser, WordParser
from handlers.processing.constraints.tokens import TokenIds, TokenSetMatcher, WordMatcher
from handlers.processing.output_parser import OutputParser
from handlers.processing.tokenization import estimate_tokenizer_bytes
from handlers.request import Parameters
from handlers.request_scope import RequestScope
from handlers.settings import MIB

if TYPE_CHECKING:
    from handlers.processing.constraints.grammars import GrammarCompiler

NO_CONSTRAINT = Constraint()

# Sizes in bytes, rounded up from measurements.
ENTRY_BYTES = 160  # for each tokenization of a choice or a word: its tuple, string and set slot
TOKEN_BYTES = 48
MIN_CONSTRAINT_BYTES = MIB // 4
MAX_CONCURRENT_COMPILE_BYTES = 2 * MIB
GRAMMAR_COMPILER_BYTES = 4 * MIB
GRAMMAR_BYTES_PER_CHAR = 400
GRAMMAR_COPY_BYTES = MIB // 16
GRAMMAR_COPY_BYTES_PER_CHAR = 4


class ConstraintCompiler:
    """Thread-safe constraint compiler for one model.

    `leading_space` is the space, possibly empty, that the model must generate between the prompt
    and the completion.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        vocab_size: int,
        stop_token_ids: frozenset[int],
        budget: MemoryBudget,
    ) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._stop_token_ids = sorted(stop_token_ids)
        self._grammar_compiler: GrammarCompiler | None = None
        self._lock = threading.Lock()
        self._compile_semaphore = threading.Semaphore()
        self._cache = ConstraintCache(budget)

    def bind_request(
        self, parameters: Parameters, scope: RequestScope, cache_salt: bytes
    ) -> Callable[[str | None], Constraint]:
        """Return a function from a raw prompt, or None for a chat, to its constraint.

        The conversations of a batch share one `Constraint` for each leading space.
        """
        if not parameters.constrained:
            return lambda _: NO_CONSTRAINT
        if not self._stop_token_ids:
            raise RequestError(
                "parameters: a constraint requires a stop token and this model has none; "
                "omit the constraint, or set eos_token_id in generation_config.json"
            )
        compile_once = cache(partial(self._compile, parameters, scope, cache_salt))

        def get_constraint(raw_prompt: str | None) -> Constraint:
            if raw_prompt is None:
                return compile_once(self._tokenizer.completion_prefix, is_chat=True)
            return compile_once("" if raw_prompt[-1:].isspace() else " ", is_chat=False)

        return get_constraint

    def _compile(
        self,
        parameters: Parameters,
        scope: RequestScope,
        cache_salt: bytes,
        leading_space: str,
        *,
        is_chat: bool,
    ) -> Constraint:
        def get_cached(
            field: str, source: object, build: Callable[[], Constraint], compile_bytes: int
        ) -> Constraint:
            digest = hashlib.sha256(json.dumps(source).encode()).digest()
            key = (cache_salt, field, leading_space, digest)
            if compile_bytes > MAX_CONCURRENT_COMPILE_BYTES and field in ("choices", "vocab_list"):
                build = partial(self._build_exclusively, build, scope)
            return self._cache.get_or_compile(key, build, compile_bytes, scope, field)

        if (choices := parameters.choices) is not None:
            build = partial(self._compile_choices, choices, leading_space, scope)
            constraint = get_cached("choices", choices, build, _estimate_compile_bytes(choices, 1))
            removed_space = leading_space if is_chat or not parameters.return_full_text else ""
            return replace(constraint, create_parser=partial(LeadingSpaceParser, removed_space))
        if (words := parameters.vocab_list) is not None:
            build = partial(self._compile_words, words, leading_space, scope)
            constraint = get_cached("vocab_list", words, build, _estimate_compile_bytes(words, 2))
            assert constraint.create_parser
            create_parser: Callable[..., OutputParser] = constraint.create_parser
            return replace(
                constraint, create_parser=partial(create_parser, keep_leading_space=not is_chat)
            )
        if (grammar := parameters.grammar) is not None:
            # After a raw prompt, the grammar itself defines any leading whitespace.
            leading_space = leading_space if is_chat else ""
            source = grammar.value if isinstance(grammar.value, str) else json.dumps(grammar.value)
            build = partial(
                self._compile_grammar, grammar.type, source, leading_space, grammar.field
            )
            compile_bytes = GRAMMAR_COMPILER_BYTES + GRAMMAR_BYTES_PER_CHAR * len(source)
            return get_cached(grammar.field, (grammar.type, source), build, compile_bytes)
        allowed_ids = parameters.allowed_token_ids or ()
        return Constraint(TokenSetMatcher([*allowed_ids, *self._stop_token_ids], self._vocab_size))

    def _build_exclusively(
        self, build: Callable[[], Constraint], scope: RequestScope
    ) -> Constraint:
        """Long lists are bound by the GIL, so parallel compiles only delay other threads."""
        with scope.hold_semaphore(self._compile_semaphore):
            return build()

    def _tokenize_entries(
        self, entries: Sequence[str], leading_space: str, field: str, scope: RequestScope
    ) -> tuple[TokenIds, ...]:
        entry_ids, get_token_bytes = [], self._tokenizer.token_bytes.__getitem__
        for entry in entries:
            scope.raise_if_cancelled()
            token_ids = self._tokenizer.encode_plain(text := leading_space + entry)
            is_lossless = b"".join(map(get_token_bytes, token_ids)) == text.encode()
            if not is_lossless or max(token_ids) >= self._vocab_size:
                raise RequestError(
                    f"{field}: an entry contains a character that this model cannot generate, "
                    "such as a control character; remove it"
                )
            entry_ids.append(tuple(token_ids))
        return tuple(entry_ids)

    def _compile_choices(
        self, choices: Sequence[str], leading_space: str, scope: RequestScope
    ) -> Constraint:
        choice_ids = self._tokenize_entries(choices, leading_space, "choices", scope)
        return Constraint(choices=choice_ids, num_bytes=_estimate_entry_bytes(choice_ids))

    def _compile_words(
        self, words: Sequence[str], leading_space: str, scope: RequestScope
    ) -> Constraint:
        words = tuple({word.strip() for word in words})
        first_word_ids = next_word_ids = self._tokenize_entries(words, " ", "vocab_list", scope)
        if leading_space != " ":
            first_word_ids = self._tokenize_entries(words, leading_space, "vocab_list", scope)
        return Constraint(
            WordMatcher(first_word_ids, next_word_ids, self._stop_token_ids, self._vocab_size),
            create_parser=partial(
                WordParser, frozenset(words), max(map(len, words)), leading_space
            ),
            num_bytes=_estimate_entry_bytes(first_word_ids + next_word_ids),
        )

    def _compile_grammar(
        self, grammar_type: str, source: str, leading_space: str, field: str
    ) -> Constraint:
        compiler = self._load_grammar_compiler()
        build = compiler.compile_regex if grammar_type == "regex" else compiler.compile_schema
        return Constraint(
            build(source, leading_space, field),
            create_parser=partial(LeadingSpaceParser, leading_space),
            num_bytes=MIN_CONSTRAINT_BYTES + GRAMMAR_BYTES_PER_CHAR * len(source),
            num_sequence_bytes=GRAMMAR_COPY_BYTES + GRAMMAR_COPY_BYTES_PER_CHAR * len(source),
        )

    def _load_grammar_compiler(self) -> "GrammarCompiler":
        with self._lock:
            if self._grammar_compiler is None:
                from handlers.processing.constraints.grammars import GrammarCompiler

                self._grammar_compiler = GrammarCompiler(
                    self._tokenizer, self._vocab_size, self._stop_token_ids
                )
            return self._grammar_compiler


def _estimate_entry_bytes(entry_ids: Sequence[TokenIds]) -> int:
    num_tokens = sum(map(len, entry_ids))
    return MIN_CONSTRAINT_BYTES + ENTRY_BYTES * len(entry_ids) + TOKEN_BYTES * num_tokens


def _estimate_compile_bytes(entries: Sequence[str], num_tokenizations: int) -> int:
    """Return the peak memory of compiling `entries` if each of their bytes became a token."""
    max_tokens = len(" ".join(entries).encode()) + 1
    entry_bytes = num_tokenizations * (ENTRY_BYTES * len(entries) + TOKEN_BYTES * max_tokens)
    return MIN_CONSTRAINT_BYTES + entry_bytes + estimate_tokenizer_bytes(max(entries, key=len))
