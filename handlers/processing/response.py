"""Builds TGI response objects and stream events from completions."""

from typing import Any

from handlers.engine.types import Vocabulary
from handlers.errors import RequestError
from handlers.processing.output_collector import CompletionDelta, CompletionOutput
from handlers.request import Request
from handlers.worker.types import SampledToken

Json = dict[str, Any]


def build_token_json(token_id: int, logprob: float | None, vocabulary: Vocabulary) -> Json:
    in_vocabulary = token_id < len(vocabulary.token_bytes)
    return {
        "id": token_id,
        "text": vocabulary.token_bytes[token_id].decode(errors="replace") if in_vocabulary else "",
        "logprob": logprob,
        "special": token_id in vocabulary.special_ids,
    }


def get_extra_fields(completion: CompletionOutput) -> Json:
    return (
        {"reasoning": completion.reasoning} if completion.reasoning else {}
    ) | completion.extra_fields


def build_response(
    request: Request, completions: list[list[CompletionOutput]], vocabulary: Vocabulary
) -> Any:
    """Build the response body. `completions` is indexed by conversation, then by sample."""
    if request.input_format == "labels":
        rankings = [rank_labels(samples[0]) for samples in completions]
        return rankings[0] if len(rankings) == 1 else rankings
    return [build_response_object(request, samples, vocabulary) for samples in completions]


def build_response_object(
    request: Request, samples: list[CompletionOutput], vocabulary: Vocabulary
) -> Json:
    """Build one conversation's response. If `n` > 1, `samples` lists every completion."""
    responses = []
    for completion in samples:
        response = {"generated_text": completion.text} | get_extra_fields(completion)
        if request.input_format == "question":
            response["answer"] = completion.text
        if request.parameters.details:
            response["details"] = _build_details(completion) | _build_token_lists(
                completion.tokens, vocabulary
            )
        responses.append(response)
    return responses[0] | ({"samples": responses} if len(responses) > 1 else {})


def rank_labels(completion: CompletionOutput) -> list[Json]:
    """Build a zero-shot classification response, sorted by descending score."""
    ranked = sorted(completion.extra_fields["scores"].items(), key=lambda pair: -pair[1])
    return [{"label": label, "score": score} for label, score in ranked]


def check_streamable(request: Request) -> None:
    if len(request.conversations) > 1 or request.parameters.n > 1:
        raise RequestError("stream: supports only one completion; send one conversation with n=1")


def build_stream_event(
    request: Request, index: int, delta: CompletionDelta, vocabulary: Vocabulary
) -> Json:
    """Build the event with 1-based `index`. The token texts concatenate to the completion."""
    token = build_token_json(delta.token.id, delta.token.logprob, vocabulary)
    # Clients skip special tokens, so a token that flushes buffered text is not marked special.
    token |= {"text": delta.text, "special": token["special"] and not delta.text}
    event: Json = {"index": index, "token": token, "generated_text": None, "details": None}
    if delta.token.top:
        event["top_tokens"] = _build_top_tokens(delta.token, vocabulary)
    if delta.reasoning:
        event["reasoning_delta"] = delta.reasoning
    if delta.completion:
        event |= {"generated_text": delta.completion.text} | get_extra_fields(delta.completion)
        if request.parameters.details:
            event["details"] = _build_details(delta.completion)
            event["details"]["input_length"] = delta.completion.prompt_tokens
    return event


def _build_details(completion: CompletionOutput) -> Json:
    return {
        "finish_reason": completion.finish_reason,
        "generated_tokens": len(completion.tokens),
        "seed": completion.seed,
        "prompt_tokens": completion.prompt_tokens,
        "cached_tokens": completion.cached_tokens,
    }


def _build_token_lists(tokens: list[SampledToken], vocabulary: Vocabulary) -> Json:
    token_lists: Json = {
        "prefill": [],
        "tokens": [build_token_json(token.id, token.logprob, vocabulary) for token in tokens],
    }
    if tokens[0].top:
        token_lists["top_tokens"] = [_build_top_tokens(token, vocabulary) for token in tokens]
    return token_lists


def _build_top_tokens(token: SampledToken, vocabulary: Vocabulary) -> list[Json]:
    return [build_token_json(token_id, logprob, vocabulary) for token_id, logprob in token.top]
