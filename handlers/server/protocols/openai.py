"""The OpenAI chat completions protocol."""

import secrets
import time
from collections.abc import Iterator

from handlers.base import BaseHandler
from handlers.errors import RequestError
from handlers.processing.output_collector import CompletionDelta, CompletionOutput
from handlers.processing.response import Json, build_token_json
from handlers.request import Request
from handlers.server.http_errors import HttpError
from handlers.server.json_encoder import encode_json
from handlers.server.protocols.base import ProtocolAdapter
from handlers.worker.types import SampledToken

FINISH_REASONS = {"length": "length", "eos_token": "stop", "stop_sequence": "stop"}


def build_model_list(handler: BaseHandler) -> Json:
    model = {"id": handler.checkpoint.name, "object": "model", "created": 0, "owned_by": "handlers"}
    extensions = {
        "max_model_len": handler.engine.context_length,
        "media": sorted(handler.modalities),
    }
    return {"object": "list", "data": [model | extensions]}


class ChatCompletionAdapter(ProtocolAdapter):
    stream_terminator = "data: [DONE]\n\n"

    def parse_request(self, body: Json) -> Request:
        if "messages" not in body:
            raise RequestError("messages: missing; send a list of messages, or `inputs` to POST /")
        request = self.handler.parse_request(body)
        if len(request.conversations) > 1:
            raise RequestError(
                f"messages: expected one conversation, got {len(request.conversations)}; send "
                "batches to POST /"
            )
        options = body.get("stream_options")
        self._include_usage = isinstance(options, dict) and bool(options.get("include_usage"))
        self._content_templates: dict[int, tuple[str, str]] = {}  # by sample index
        self._common_fields = {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "object": "chat.completion.chunk" if request.stream else "chat.completion",
            "created": int(time.time()),
            "model": self.handler.checkpoint.name,
            "system_fingerprint": None,
        }
        return request

    def build_response(self, completions: list[list[CompletionOutput]]) -> Json:
        choices = []
        for index, completion in enumerate(completions[0]):
            message = {"role": "assistant", "content": completion.text} | completion.extra_fields
            if completion.reasoning:
                message["reasoning_content"] = completion.reasoning
            choices.append(
                self._build_choice(index, completion.tokens, completion) | {"message": message}
            )
        return self._common_fields | {"choices": choices, "usage": _build_usage(completions[0])}

    def build_events(self, deltas: list[CompletionDelta]) -> Iterator[Json | str]:
        for delta in deltas:
            is_plain = not (delta.reasoning or delta.completion or self.request.parameters.details)
            if is_plain and (template := self._content_templates.get(delta.sample_index)):
                yield template[0] + encode_json(delta.text) + template[1]
                continue
            message_delta: Json = {"content": delta.text}
            if delta.sample_index not in self._content_templates:
                self._content_templates[delta.sample_index] = self._encode_template(
                    delta.sample_index
                )
                message_delta["role"] = "assistant"
            if delta.reasoning:
                message_delta["reasoning_content"] = delta.reasoning
            if delta.completion:
                message_delta |= delta.completion.extra_fields
            choice = self._build_choice(delta.sample_index, [delta.token], delta.completion)
            yield self._build_chunk(choice, message_delta)

    def build_final_events(self, completions: list[list[CompletionOutput]]) -> Iterator[Json]:
        if self._include_usage:
            yield self._common_fields | {"choices": [], "usage": _build_usage(completions[0])}

    @staticmethod
    def get_status(error: HttpError) -> int:
        return 400 if error.status == 422 else error.status

    @staticmethod
    def build_error(error: HttpError) -> Json:
        error_type = "invalid_request" if error.error_type == "validation" else error.error_type
        details = {"message": error.message, "type": f"{error_type}_error", "param": None}
        return {"error": details | {"code": error.error_type}}

    def _build_chunk(self, choice: Json, message_delta: Json) -> Json:
        return self._common_fields | {"choices": [choice | {"delta": message_delta}]}

    def _encode_template(self, sample_index: int) -> tuple[str, str]:
        """The JSON before and after `content` in a chunk that has nothing else: most chunks."""
        chunk = self._build_chunk(self._build_choice(sample_index, [], None), {"content": ""})
        prefix, _, suffix = encode_json(chunk).rpartition('""')
        return prefix, suffix

    def _build_choice(
        self, index: int, tokens: list[SampledToken], completion: CompletionOutput | None
    ) -> Json:
        choice: Json = {"index": index, "logprobs": None, "finish_reason": None}
        if completion:
            choice["finish_reason"] = FINISH_REASONS[completion.finish_reason]
        if self.request.parameters.details:
            # Unlike TGI, OpenAI omits the EOS token from logprobs.
            content_tokens = (
                tokens[:-1] if completion and completion.finish_reason == "eos_token" else tokens
            )
            content = [
                self._build_logprob(token.id, token.logprob)
                | {"top_logprobs": [self._build_logprob(*pair) for pair in token.top]}
                for token in content_tokens
            ]
            choice["logprobs"] = {"content": content}
        return choice

    def _build_logprob(self, token_id: int, logprob: float | None) -> Json:
        tokenizer = self.handler.tokenizer
        text = build_token_json(token_id, logprob, tokenizer)["text"]
        token_bytes = tokenizer.token_bytes[token_id] if text else b""
        return {"token": text, "logprob": logprob, "bytes": list(token_bytes)}


def _build_usage(samples: list[CompletionOutput]) -> Json:
    first, num_generated = samples[0], sum(len(completion.tokens) for completion in samples)
    return {
        "prompt_tokens": first.prompt_tokens,
        "completion_tokens": num_generated,
        "total_tokens": first.prompt_tokens + num_generated,
        "prompt_tokens_details": {"cached_tokens": first.cached_tokens},
    }
