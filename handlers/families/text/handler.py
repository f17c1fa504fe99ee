"""Handler for any causal language model, or a LoRA adapter of one."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from handlers.base import BaseHandler
from handlers.checkpoint import Checkpoint, Tokenizer, Weights, load_tokenizer
from handlers.checkpoint.fast_tokenizer import TOKENIZER_FILES
from handlers.checkpoint.lora import is_adapter, merge_adapter, resolve_base_checkpoint
from handlers.errors import CheckpointError
from handlers.families.registry import TEXT, detect_family
from handlers.families.shared.reasoning import END_THINK, THINK, ReasoningParser, ends_in_reasoning
from handlers.processing.multimodal import PlaceholderLayout, ProcessedMessage
from handlers.processing.output_parser import OutputParser, TrimmingParser
from handlers.worker.loader import load_model_runner
from handlers.worker.model_runner import ModelRunner


class EndpointHandler(BaseHandler):
    @cached_property
    def base_checkpoint(self) -> Checkpoint:
        """The checkpoint with the full weights: an adapter's base model, else `checkpoint`."""
        if not is_adapter(self.checkpoint) or self.checkpoint.has_weights():
            return self.checkpoint
        base = resolve_base_checkpoint(self.checkpoint, self.settings.base_model)
        if detect_family(base) is not TEXT:
            raise CheckpointError(
                f"{self.checkpoint.name} is an adapter of {base.name}, but only a text model's "
                "adapter can be merged at load time; merge it with PEFT's `merge_and_unload` "
                "and serve the result"
            )
        return base

    def load_tokenizer(self) -> Tokenizer:
        has_tokenizer = any(map(self.checkpoint.find_file, TOKENIZER_FILES))
        return load_tokenizer(self.checkpoint if has_tokenizer else self.base_checkpoint)

    def open_weights(self) -> Weights:
        return self.base_checkpoint.open_weights()

    def load_model(self, weights: Weights) -> ModelRunner:
        config = self.base_checkpoint.config
        if self.base_checkpoint is not self.checkpoint:
            weights, config = merge_adapter(self.checkpoint, weights, config)
        return load_model_runner(config, weights, self.device_config)

    def find_stop_token_ids(self) -> frozenset[int]:
        return super().find_stop_token_ids() | self.base_checkpoint.read_eos_token_ids()

    def render_prompt(self, messages: Sequence[ProcessedMessage], parameters: Any) -> str:
        prompt = super().render_prompt(messages, parameters)
        if parameters.enable_thinking is False and ends_in_reasoning(prompt):
            return f"{prompt}\n{END_THINK}\n\n"  # the template ignores `enable_thinking`
        return prompt

    def create_output_parser(
        self, parameters: Any, layouts: Sequence[PlaceholderLayout]
    ) -> OutputParser:
        cache, enable_thinking = self._starts_in_reasoning, parameters.enable_thinking
        if enable_thinking not in cache:
            prompt = self.render_prompt([ProcessedMessage("user", ("Hi",))], parameters)
            cache[enable_thinking] = ends_in_reasoning(prompt)
        return ReasoningParser(TrimmingParser(), THINK, END_THINK, cache[enable_thinking])

    @cached_property
    def _starts_in_reasoning(self) -> dict[bool | None, bool]:
        """Cache of whether the prompt ends with `THINK`, keyed by `enable_thinking`."""
        return {}
