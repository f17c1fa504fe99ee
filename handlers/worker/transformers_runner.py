"""Runs a transformers causal LM one sequence at a time, each on the model's own cache."""

import copy
import inspect
import logging
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

from handlers.layers.backends.device import DeviceConfig, copy_to_device
from handlers.settings import Settings
from handlers.worker.model_runner import ModelRunner, are_logits_close, warn_about_slow_path
from handlers.worker.types import ScheduledChunk, SchedulerOutput

logger = logging.getLogger(__name__)

DEFAULT_CONTEXT_LENGTH = 32_768  # for a config without `max_position_embeddings`


@dataclass
class _SequenceState:
    cache: Any = None
    embeddings: Tensor | None = None  # of all tokens so far, if the model runs without a cache


class TransformersModelRunner(ModelRunner):
    """The scheduler's blocks only account for memory here; the block tables are not read."""

    name = "stock"

    def __init__(self, model: Any, device_config: DeviceConfig) -> None:
        self._model, self._config = model, model.config.get_text_config()
        max_positions = getattr(self._config, "max_position_embeddings", None) or 0
        super().__init__(
            device_config,
            self._config.vocab_size,
            model.get_input_embeddings().embedding_dim,
            max_positions if max_positions > 0 else DEFAULT_CONTEXT_LENGTH,
        )
        parameters = inspect.signature(model.forward).parameters
        self._has_logits_to_keep = "logits_to_keep" in parameters
        self._cache_name = "cache" if "cache" in parameters else "past_key_values"  # differs in 5.x
        self._use_cache = True
        self._states: dict[int, _SequenceState] = defaultdict(_SequenceState)

    def initialize_kv_cache(
        self, settings: Settings, max_step_tokens: int, encoder_bytes: int
    ) -> int:
        config = self._config
        self._use_cache = self._supports_chunked_prefill()
        if not self._use_cache:
            logger.warning("This model's cache cannot be extended; each step recomputes the prompt")
        if self.device_config.is_cuda:
            warn_about_slow_path([f"this {config.model_type} config has no native decoder"])
        num_heads = getattr(config, "num_attention_heads", 1)
        num_kv_heads = getattr(config, "num_key_value_heads", None) or num_heads
        kv_size = 2 * self.hidden_size * num_kv_heads // num_heads
        num_values = getattr(config, "num_hidden_layers", 1) * kv_size
        kv_bytes = {self.device_config.device: num_values * self.device_config.dtype.itemsize}
        return self.determine_num_blocks(settings, max_step_tokens, encoder_bytes, kv_bytes)

    def update_states(self, step: SchedulerOutput) -> None:
        super().update_states(step)
        for parent_id, child_id in step.forks:
            self._states[child_id] = copy.deepcopy(self._states[parent_id])
        for sequence_id in step.freed_sequence_ids:
            self._states.pop(sequence_id, None)

    def execute_model(self, step: SchedulerOutput) -> Tensor:
        return torch.cat([self._execute_chunk(chunk) for chunk in step.chunks])

    def close(self) -> None:
        super().close()
        self._states.clear()
        del self._model

    def _execute_chunk(self, chunk: ScheduledChunk) -> Tensor:
        state, embeddings = self._states[chunk.sequence_id], self._embed_tokens(chunk.token_ids)
        self.encoder_runner.merge_multimodal_embeddings(embeddings, [chunk])
        if not chunk.parents:
            return self._forward(state, embeddings, chunk.start, chunk.num_logits)

        # Not every model accepts a tree mask, so each root-to-leaf path runs on a cache copy.
        root_index = len(embeddings) - len(chunk.parents)
        if root_index:
            self._forward(state, embeddings[:root_index], chunk.start, 0)
        logits_by_node: dict[int, Tensor] = {}
        for leaf in sorted(set(range(len(chunk.parents))) - set(chunk.parents)):
            path = [leaf]
            while path[0]:
                path.insert(0, chunk.parents[path[0]])
            nodes = embeddings[root_index:][path]
            logits = self._forward(copy.deepcopy(state), nodes, chunk.start + root_index, len(path))
            logits_by_node |= zip(path, logits, strict=True)
        return torch.stack([logits_by_node[node] for node in range(len(chunk.parents))])

    def _embed_tokens(self, token_ids: list[int]) -> Tensor:
        uploaded = copy_to_device(token_ids, self.device_config.device)
        return self._model.get_input_embeddings()(uploaded.clamp(min=0))

    def _forward(
        self, state: _SequenceState, embeddings: Tensor, start: int, num_logits: int
    ) -> Tensor:
        end = start + len(embeddings)
        arguments: dict[str, Any] = {}
        if self._has_logits_to_keep:
            arguments["logits_to_keep"] = num_logits or 1
        if state.cache is not None:
            arguments[self._cache_name] = state.cache
        if not self._use_cache:
            previous = [] if state.embeddings is None else [state.embeddings]
            embeddings = state.embeddings = torch.cat([*previous, embeddings])
        output = self._model(
            inputs_embeds=embeddings[None].clone(),  # some models scale them in place
            attention_mask=torch.ones(1, end, dtype=torch.long, device=embeddings.device),
            use_cache=self._use_cache,
            **arguments,
        )
        state.cache = output.get(self._cache_name) if self._use_cache else None
        logits = output.logits[0]
        return logits[len(logits) - num_logits :].to(self.device_config.device)

    def _supports_chunked_prefill(self) -> bool:
        """Recurrent and fixed-size caches cannot take a second chunk; a self-test detects them."""
        embeddings = self._embed_tokens([index % self.vocab_size for index in range(1, 9)])
        state = _SequenceState()
        try:
            self._forward(state, embeddings[:4], 0, 4)
            if type(state.cache) not in (tuple, transformers.DynamicCache):
                return False
            expected = self._forward(_SequenceState(), embeddings, 0, 4)
            return are_logits_close(self._forward(state, embeddings[4:], 4, 4), expected)
        except Exception:
            logger.debug("The cache self-test failed", exc_info=True)
            return False
