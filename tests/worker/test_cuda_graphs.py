"""CUDA graphs on a CPU, with a fake graph that replays recorded operators on the same tensors.

As on a GPU, every Python-level decision is fixed at capture time.
"""

from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from handlers.layers.backends.torch_backend import TorchBackend
from handlers.settings import Settings
from tests.engine.requests import generate_token_ids, make_requests, run_concurrently

CAPTURE_SIZES = (1, 4, 16, 64)


class OpRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.num_replays = [], 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **options or {})
        self.calls.append((operator, arguments, options or {}, result))
        return result

    def capture_begin(self, pool, capture_error_mode):
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)

    def replay(self):
        self.num_replays += 1
        for operator, arguments, options, result in self.calls:
            new_result = operator(*arguments, **options)
            for old, new in zip(tree_leaves(result), tree_leaves(new_result), strict=True):
                if old.data_ptr() != new.data_ptr():  # neither a view nor an in-place operator
                    old.copy_(new)


@pytest.fixture
def graphs(monkeypatch):
    """The fake graphs that have been captured."""
    recorders = []
    fake_torch = mock.MagicMock(long=torch.long)
    fake_torch.cuda.CUDAGraph = lambda: recorders.append(OpRecorder()) or recorders[-1]
    monkeypatch.setattr("handlers.worker.cuda_graphs.torch", fake_torch)
    monkeypatch.setattr("handlers.worker.cuda_graphs.CAPTURE_SIZES", CAPTURE_SIZES)
    return recorders


@torch.inference_mode()
def enable_graphs(handler):
    handler.engine.model_runner.backend = TorchBackend  # as on a GPU without Triton
    return handler.engine.model_runner.enable_cuda_graphs(Settings())


@pytest.mark.parametrize("name", ["mistral", "qwen3", "longrope"])
def test_replayed_steps_match_eager_steps(load_handler, graphs, name):
    requests = [*make_requests(12), ("Count " * 60, {"max_new_tokens": 300, "min_new_tokens": 300})]
    eager, replaying = (load_handler(name, device="cpu", overlap=value) for value in (False, True))
    assert enable_graphs(replaying) == []
    assert replaying.engine.model_runner.backend_name == "cuda graphs, torch"
    assert len(graphs) == len(CAPTURE_SIZES)  # captured before the first request
    expected = [generate_token_ids(eager, request) for request in requests]
    assert run_concurrently(lambda r: generate_token_ids(replaying, r), requests) == expected
    assert sum(graph.num_replays for graph in graphs) > 3 * len(graphs) > 3 * len(CAPTURE_SIZES)


def test_self_test_disables_graphs_that_ignore_new_inputs(load_handler, graphs, monkeypatch):
    monkeypatch.setattr(OpRecorder, "replay", lambda recorder: None)
    handler = load_handler(device="cpu")
    [cause] = enable_graphs(handler)
    assert "no CUDA graphs" in cause
    assert handler.engine.model_runner.backend_name == "torch"
