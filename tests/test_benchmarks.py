"""The load client against tiny handlers, and the checkpoints of the GPU benchmark."""

import json
import socket
import threading
from argparse import Namespace
from contextlib import closing, contextmanager
from dataclasses import replace

import pytest
import tokenizers
import torch
import uvicorn
from safetensors.torch import load_file

pytest.importorskip("aiohttp")

from benchmarks.checkpoints import build_checkpoint, install_tokenizer
from benchmarks.gpu import read_backend
from benchmarks.load import measure_workloads, record_row, select_workloads
from benchmarks.load_client import PassResult, Response, run_pass, summarize_pass
from benchmarks.load_workloads import WORKLOADS, build_request_bodies
from benchmarks.servers import PYTHON, Server, launch_server
from handlers.families import EndpointHandler
from handlers.server import create_app
from tests.tiny import common, text

OPTIONS = Namespace(seed="0", timeout_s=120)


@contextmanager
def serve_handler(handler):
    server = uvicorn.Server(uvicorn.Config(create_app(handler), log_config=None, access_log=False))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join(60)


@pytest.fixture(scope="module")
def text_server_url(tiny_handler):
    with serve_handler(tiny_handler("text")) as url:
        yield url


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("text", "decode-8"),
        ("text", "sample-64"),
        ("text", "classify-64"),
        ("text", "json-32"),
        ("opencua", "photo-32"),
        ("opencua", "same-screen-16"),
    ],
)
def test_workload_produces_valid_outputs(tiny_handler, family, name):
    workload = WORKLOADS[name].shrink()
    with serve_handler(tiny_handler(family)) as url:
        [row] = measure_workloads("ours", url, "model", {name: workload}, OPTIONS)
    assert row.get("error") is None
    assert row["valid"] == 1
    assert row["prompt_tokens"] > workload.prefix_length + workload.input_length
    if not workload.constraint:
        assert row["output_tokens"] == workload.max_tokens


def test_failed_workload_is_saved_and_does_not_stop_the_next(text_server_url, tmp_path):
    workloads = {name: WORKLOADS[name].shrink() for name in ("photo-1", "decode-1")}
    options, rows = Namespace(**vars(OPTIONS), output=tmp_path / "results.json"), []
    for row in measure_workloads("ours", text_server_url, "model", workloads, options):
        record_row(rows, row, options)
        assert json.loads(options.output.read_text())["rows"][-1] == row
    assert rows[0]["error"].startswith("ResponseError: (400")
    assert rows[1]["valid"] == 1


def test_backend_is_read_from_metrics(text_server_url):
    backend = read_backend(Server(text_server_url))["backend"]
    with Server(text_server_url).open_response("/metrics") as response:
        assert f'path="{backend}"' in response.read().decode()


def test_pass_times_out_if_the_server_does_not_respond():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with pytest.raises(TimeoutError, match="0 of 2 requests"):
            run_pass(url, [b"{}", b"{}"], concurrency=2, timeout_s=0.05)


def test_short_output_is_invalid_and_stream_error_raises():
    def summarize_event(event):
        data = f"data: {json.dumps(event)}\n\ndata: [DONE]\n\n".encode()
        return summarize_pass(WORKLOADS["decode-1"], PassResult(1, [Response(data, 1, 1)]))

    assert summarize_event({"usage": {"prompt_tokens": 5, "completion_tokens": 255}})["valid"] == 0
    with pytest.raises(ValueError, match="out of memory"):
        summarize_event({"error": {"message": "out of memory"}})


def test_dialects_share_prompts_and_force_the_output_length():
    workload = WORKLOADS["long-16"]
    ours, vllm = (build_request_bodies(workload, "0", dialect=name) for name in ("ours", "vllm"))
    assert (len(ours.warmup), len(ours.timed)) == (4, 16)
    assert len({*ours.warmup, *ours.timed}) == 20
    our_body, vllm_body = json.loads(ours.timed[0]), json.loads(vllm.timed[0])
    assert our_body.pop("min_new_tokens") == workload.max_tokens
    assert vllm_body.pop("ignore_eos") is True
    assert our_body == vllm_body


@pytest.mark.parametrize(("name", "num_images"), [("screen-8", 3), ("same-screen-16", 1)])
def test_number_of_distinct_images(name, num_images):
    bodies = build_request_bodies(WORKLOADS[name].shrink(), "0").timed
    image_parts = [json.loads(body)["messages"][0]["content"][0] for body in bodies]
    assert len({part["image_url"]["url"] for part in image_parts}) == num_images


def test_workloads_are_selected_by_name_or_kind():
    selected = select_workloads(["json-32", "vision", "decode-1"])
    assert list(selected["text"]) == ["json-32", "decode-1"]
    assert len(selected["vision"]) == 5


def test_launch_failure_reports_exit_status_and_appends_to_log(tmp_path):
    log_path = tmp_path / "server.log"
    log_path.write_text("previous run\n")
    command = f"{PYTHON} -c 'import sys; sys.exit(sys.argv[1].upper())' {{model}}"
    with (
        pytest.raises(RuntimeError, match=r"exited with status 1: .*\nMISSING"),
        launch_server(command, {}, log_path=log_path, model="missing"),
    ):
        pass
    assert log_path.read_text() == "previous run\nMISSING\n"


def test_streamed_shards_match_generated_tensors(tmp_path, monkeypatch):
    monkeypatch.setattr(common, "SHARD_BYTES", 2**16)
    monkeypatch.setattr(common, "COPY_CHUNK_BYTES", 1000)
    shapes = common.get_decoder_shapes(common.make_decoder_config())
    common.write_random_weights(tmp_path, shapes)
    weight_map = json.loads((tmp_path / common.INDEX_FILE).read_text())["weight_map"]
    shards = {file: load_file(tmp_path / file) for file in set(weight_map.values())}
    assert len(shards) > 1
    for name, expected in common.make_random_tensors(shapes).items():
        assert torch.equal(shards[weight_map[name]][name], expected.bfloat16())


def test_text_checkpoint_pads_tokenizer_and_never_stops(tiny_checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(text, "FULL_WIDTH_BASE_TOKENS", 995)
    source_directory, directory = tiny_checkpoint("text")[0], tmp_path / "text"
    build_checkpoint("text", directory, str(source_directory), tiny=True)

    source, padded = (
        tokenizers.Tokenizer.from_file(str(path / "tokenizer.json"))
        for path in (source_directory, directory)
    )
    prompt = f"<|im_start|>{common.CORPUS[3]}<|im_end|>"
    assert padded.get_vocab_size() == 1000
    assert padded.encode(prompt).ids == source.encode(prompt).ids
    lm_head = load_file(directory / "model-0.safetensors")["lm_head.weight"]
    zero_rows = (lm_head == 0).all(dim=1).nonzero().flatten().tolist()
    assert zero_rows == [source.token_to_id("<|im_end|>")]

    workloads = {"sample-64": replace(WORKLOADS["sample-64"].shrink(), max_tokens=64)}
    with (
        closing(EndpointHandler(directory, dtype="float32", kv_cache_tokens=1024)) as handler,
        serve_handler(handler) as url,
    ):
        [row] = measure_workloads("ours", url, "model", workloads, OPTIONS, force_length=False)
    assert row["valid"] == 1


def test_tokenizer_larger_than_the_vocabulary_is_rejected(tiny_checkpoint, tmp_path):
    common.write_json(tmp_path, "config.json", {"vocab_size": 100})
    with pytest.raises(ValueError, match="out of range for vocab_size=100"):
        install_tokenizer(tiny_checkpoint("text")[0], tmp_path)
