"""Validates request parameters against the model and converts them to engine parameters."""

import secrets

from handlers.engine.types import GenerationParams
from handlers.errors import RequestError
from handlers.processing.constraints import Constraint
from handlers.request import Parameters
from handlers.worker.types import SamplingParams


def build_generation_params(
    parameters: Parameters,
    constraint: Constraint,
    *,
    max_new_tokens: int,
    stop_token_ids: frozenset[int],
    vocab_size: int,
    penalize_prompt: bool,
    logprobs: bool,
) -> GenerationParams:
    return GenerationParams(
        max_new_tokens=max_new_tokens,
        stop_token_ids=stop_token_ids,
        min_new_tokens=parameters.min_new_tokens,
        stop=parameters.stop,
        sampling=build_sampling_params(parameters, vocab_size, penalize_prompt=penalize_prompt),
        seed=resolve_seed(parameters),
        logprobs=logprobs or parameters.details,
        top_n_tokens=parameters.top_n_tokens,
        matcher=constraint.matcher,
        choices=constraint.choices,
        n=parameters.n,
        best_of=parameters.best_of,
        num_beams=parameters.num_beams,
        length_penalty=parameters.length_penalty,
    )


def build_sampling_params(
    parameters: Parameters, vocab_size: int, *, penalize_prompt: bool
) -> SamplingParams:
    for token_id in parameters.logit_bias:
        if not 0 <= token_id < vocab_size:
            raise RequestError(
                f"logit_bias: token id {token_id} is out of range for vocab_size={vocab_size}"
            )
    return SamplingParams(
        temperature=parameters.temperature if parameters.do_sample else 0.0,
        top_k=min(parameters.top_k, vocab_size),
        top_p=parameters.top_p,
        min_p=parameters.min_p,
        typical_p=parameters.typical_p,
        repetition_penalty=parameters.repetition_penalty,
        penalize_prompt=penalize_prompt,
        frequency_penalty=parameters.frequency_penalty,
        presence_penalty=parameters.presence_penalty,
        no_repeat_ngram_size=parameters.no_repeat_ngram_size,
        logit_bias=parameters.logit_bias,
    )


def resolve_seed(parameters: Parameters) -> int:
    # A JavaScript number represents 53 bits exactly, so any client can send the seed back.
    return secrets.randbits(53) if parameters.seed is None else parameters.seed


def validate_prompt_length(num_prompt_tokens: int, context_length: int) -> None:
    if num_prompt_tokens >= context_length:
        raise RequestError(
            f"inputs: the prompt has {num_prompt_tokens} tokens, but the context length is "
            f"{context_length} including the completion; send less text or media, or set `truncate`"
        )


def resolve_max_new_tokens(
    parameters: Parameters, num_prompt_tokens: int, context_length: int
) -> int:
    """Return the completion's token limit, capped by the remaining context length."""
    num_remaining = context_length - num_prompt_tokens
    if parameters.max_new_tokens is not None:
        return min(num_remaining, parameters.max_new_tokens)
    if parameters.max_length is None:
        return num_remaining
    if parameters.max_length <= num_prompt_tokens:
        raise RequestError(
            f"max_length: {parameters.max_length} must exceed the prompt length of "
            f"{num_prompt_tokens} tokens; increase it, or use max_new_tokens"
        )
    return min(num_remaining, parameters.max_length - num_prompt_tokens)
