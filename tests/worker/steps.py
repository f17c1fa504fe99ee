"""Paged model runners and scheduler outputs for them, without an engine."""

from array import array

import torch

from handlers.checkpoint import Weights
from handlers.layers.backends.device import DeviceConfig
from handlers.layers.backends.torch_backend import TorchBackend
from handlers.layers.kv_cache import count_required_blocks
from handlers.settings import Settings
from handlers.worker.loader import load_model_runner
from handlers.worker.types import ScheduledChunk, SchedulerOutput
from tests.engine.checkpoints import get_config
from tests.tiny import common
from tests.tiny.kimi_vl import get_deepseek_shapes

REFERENCE_SETTINGS = Settings(kv_cache_tokens=2048, triton=False, cuda_graphs=False)


def make_model_runner(name, device, dtype, settings=REFERENCE_SETTINGS):
    config = get_config(name)
    if config["model_type"] == "deepseek_v3":
        shapes = get_deepseek_shapes(config)
    else:
        head_dim = config["hidden_size"] // config["num_attention_heads"]
        shapes = common.get_decoder_shapes({"head_dim": head_dim} | config)
    weights = Weights.from_shapes(shapes)
    if device != "meta":
        tensors = common.make_random_tensors(shapes)
        weights = weights.with_transform(lambda name, _: tensors[name])
    device_config = DeviceConfig(torch.empty(0, device=device).device, dtype)
    runner = load_model_runner(config, weights, device_config)
    runner.initialize_kv_cache(settings, 512, 0)
    if device != "cuda":
        runner.backend = TorchBackend  # the reference, in place of a CPU backend
    return runner


def make_mixed_steps():
    """A prefill; a decode beside a chunk, a draft and a tree; trees of two shapes; decodes."""
    tables = [array("q", range(n, 512, 4)[: count_required_blocks(200)]) for n in range(4)]

    def make_chunk(index, start, count, num_logits=1, parents=None):
        token_ids = [(37 * n + index) % 384 for n in range(start, start + count)]
        return ScheduledChunk(index, tables[index], start, token_ids, 9, num_logits, parents)

    steps = [
        [(0, 0, 140), (1, 0, 5), (2, 0, 12), (3, 0, 12)],
        [(0, 140, 1), (1, 5, 40), (2, 12, 3, 3), (3, 12, 5, 4, [-1, 0, 0, 1])],
        [(0, 141, 3, 3, [-1, 0, 0]), (1, 45, 7, 4, [-1, 0, 1, 0]), (3, 13, 70)],
        [(0, 141, 1), (1, 45, 2, 2), (2, 15, 1)],
    ]
    return [SchedulerOutput([make_chunk(*arguments) for arguments in step]) for step in steps]
