"""Each optimized forward path against the reference path, and the startup self-test."""

from array import array
from dataclasses import replace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from handlers.layers.backends.buckets import ChunkShape, bucket_chunks
from handlers.layers.backends.cpu import CpuBfloat16Backend, CpuFloat32Backend
from handlers.layers.backends.torch_backend import TorchBackend
from handlers.layers.forward_batch import ForwardBatch
from handlers.settings import Settings
from handlers.worker.input_batch import reorder_batch
from handlers.worker.model_runner import PROFILE_PARAMS, are_logits_close
from handlers.worker.types import BeamRow, SamplingRow, SchedulerOutput, ScoringRow
from tests.worker.steps import make_mixed_steps, make_model_runner

ARCHITECTURES = ["mistral", "qwen3", "longrope", "deepseek"]


def make_all_row_types():
    token_ids, params = array("q", [1, 2, 3]), replace(PROFILE_PARAMS, top_k=5, typical_p=0.9)
    return [
        SamplingRow(0, 2, 0, params, token_ids, 2, banned_token_ids=[[1]]),
        BeamRow(1, 2, 1, params, token_ids, 2, num_candidates=4),
        ScoringRow(2, 2, [4, 5]),
    ]


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_steps_use_one_device_and_read_nothing_on_the_host(name):
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        runner = make_model_runner(name, "meta", torch.bfloat16)
        for step in make_mixed_steps():
            logits = runner.execute_model(step)
            assert logits.shape == (sum(c.num_logits for c in step.chunks), runner.vocab_size)
        runner.sample_tokens(logits, make_all_row_types())
        pending = replace(step.chunks[0], has_pending_token=True)
        assert runner.execute_model(SchedulerOutput([pending])).shape == (1, runner.vocab_size)


@pytest.mark.parametrize("num_rows", [1, 8])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_static_forward_matches_eager_forward(name, num_rows):
    runner = make_model_runner(name, "cpu", torch.float32)
    *earlier_steps, last_step = make_mixed_steps()
    chunks = last_step.chunks[:num_rows]
    for step in earlier_steps:
        runner.execute_model(step)
    buffer = torch.from_numpy(runner.prepare_inputs(chunks, num_rows))
    hidden_states = runner.forward_static(ForwardBatch.view(buffer, num_rows), 256)
    expected = runner.execute_model(SchedulerOutput(chunks))
    logits = runner.model.lm_head(hidden_states[: len(expected)])
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_bucketed_attention_matches_each_chunk_alone(name):
    batched, sequential = (make_model_runner(name, "cpu", torch.float32) for _ in range(2))
    for step in make_mixed_steps():
        shapes = [
            ChunkShape(len(c.token_ids), c.end, c.parents) for c in reorder_batch(step.chunks)
        ]
        assert len(bucket_chunks(shapes)) < len(shapes)
        expected = torch.cat([sequential.execute_model(SchedulerOutput([c])) for c in step.chunks])
        torch.testing.assert_close(batched.execute_model(step), expected, atol=1e-4, rtol=0)


def assert_runners_agree(runner, reference, float32_tolerance):
    for step in make_mixed_steps():
        logits, expected = runner.execute_model(step), reference.execute_model(step)
        assert are_logits_close(logits, expected)
        if logits.dtype == torch.float32:
            torch.testing.assert_close(logits, expected, atol=float32_tolerance, rtol=0)


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [
        (CpuFloat32Backend, torch.float32),
        (CpuBfloat16Backend, torch.float32),
        (CpuBfloat16Backend, torch.bfloat16),
    ],
)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_cpu_backends_match_the_reference(name, backend, dtype, monkeypatch):
    monkeypatch.setattr("handlers.layers.backends.cpu.MIN_MATMUL_COST", 0)
    runner, reference = (make_model_runner(name, "cpu", dtype) for _ in range(2))
    runner.backend = backend
    assert_runners_agree(runner, reference, 1e-4)


class IncorrectBackend(TorchBackend):
    def write_kv_cache(self, entries, cache):
        super().write_kv_cache(entries.flip(1), cache)


class FailingBackend(TorchBackend):
    def silu_and_mul(self, gate_up):
        raise RuntimeError("cuModuleLoadData failed")


class CorrectBackend(TorchBackend):
    name = "triton"


@pytest.mark.parametrize(
    ("backend", "cause"),
    [(IncorrectBackend, "differ"), (FailingBackend, "cuModuleLoadData"), (CorrectBackend, None)],
)
def test_self_test_enables_only_a_matching_backend(backend, cause, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr("handlers.layers.backends.triton.backend.TritonBackend", backend)
    runner = make_model_runner("llama", "cpu", torch.bfloat16)
    causes = runner.enable_triton(Settings())
    assert runner.backend_name == ("torch" if cause else "triton")
    assert [cause in text for text in causes] == ([True] if cause else [])


@pytest.mark.gpu
@pytest.mark.parametrize("triton", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ARCHITECTURES)
@torch.inference_mode()
def test_tuned_path_matches_the_reference_on_a_gpu(name, dtype, triton):
    runner = make_model_runner(name, "cuda", dtype, Settings(kv_cache_tokens=2048, triton=triton))
    assert runner.backend_name == "cuda graphs, " + ("triton" if triton else "torch")
    assert_runners_agree(runner, make_model_runner(name, "cuda", dtype), 1e-3)


@pytest.mark.gpu
@torch.inference_mode()
def test_launching_a_step_never_synchronizes_on_a_gpu():
    runner = make_model_runner("qwen3", "cuda", torch.bfloat16, Settings(kv_cache_tokens=2048))
    torch.cuda.set_sync_debug_mode("error")
    try:
        for step in make_mixed_steps():
            output = runner.sample_tokens(runner.execute_model(step), make_all_row_types())
        runner.execute_model(SchedulerOutput([replace(step.chunks[0], has_pending_token=True)]))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert list(map(len, output.get_output().tokens)) == [1, 4, 2]
