"""Runs the workloads of `benchmarks.load` on a GPU, with full-size random checkpoints.

Text uses a checkpoint the size of Llama 3 8B, and vision one the size of OpenCUA-7B.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from http.client import HTTPException
from pathlib import Path

from benchmarks.dialects import get_dialect
from benchmarks.load import (
    add_load_options,
    finish_run,
    format_error,
    measure_workloads,
    record_row,
    select_workloads,
)
from benchmarks.load_client import run_pass, summarize_pass
from benchmarks.load_workloads import WORKLOADS, Workload, build_request_bodies
from benchmarks.model_ids import TEXT_MODEL
from benchmarks.report import Row, make_parser, run_in_subprocess
from benchmarks.servers import (
    SERVE_COMMAND,
    ResponseError,
    Server,
    connect_to_server,
    exit_on_sigterm,
    select_servers,
)

# Random weights produce repetitive output, which would inflate the gain from prompt lookup.
GPU_SETTINGS = {"speculation": False, "device": "cuda", "dtype": "bfloat16"}
TINY_SETTINGS = GPU_SETTINGS | {"device": "cpu", "dtype": "float32", "kv_cache_tokens": 8192}
COMPILER_CACHE_VARIABLES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "VLLM_CACHE_ROOT")
BACKEND_PATTERN = re.compile(r'^handlers_engine_info\{.*\bpath="([^"]*)"', re.MULTILINE)
METRICS_TIMEOUT_S = 5
FIRST_TOKEN_WORKLOADS = {
    kind: replace(WORKLOADS[name], num_requests=0, max_tokens=1)  # one warm-up request
    for kind, name in (("text", "decode-1"), ("vision", "photo-1"))
}


@contextmanager
def prepare_checkpoint(kind: str, options: argparse.Namespace) -> Iterator[Path]:
    """Yield the `kind` checkpoint. It is deleted afterward unless --checkpoint-directory is set."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        parent_directory = Path(options.checkpoint_directory or temporary_directory).resolve()
        directory = parent_directory / (f"tiny-{kind}" if options.tiny else kind)
        if not directory.exists():
            started_at = time.perf_counter()
            run_in_subprocess(_build_checkpoint, kind, directory, options.tokenizer, options.tiny)
            print(f"Built {directory} in {time.perf_counter() - started_at:.1f} s", file=sys.stderr)
        yield directory


def measure_server(
    name: str,
    target: str,
    kind: str,
    model: str,
    workloads: dict[str, Workload],
    options: argparse.Namespace,
) -> Iterator[Row]:
    """Start a server, and yield a row for its startup followed by one row per workload."""
    dialect, first_token_workload = get_dialect(name), FIRST_TOKEN_WORKLOADS[kind]
    if kind == "vision" and dialect != "ours":
        model = options.peer_vision_model or model
    # Our checkpoints never sample a stop token, so our server needs no `min_new_tokens`, which
    # would add a logits processor. Peers may load dummy weights, and `ignore_eos` costs nothing.
    force_length = dialect != "ours"
    first_bodies = build_request_bodies(
        first_token_workload, options.seed, dialect=dialect, model=model, force_length=force_length
    ).warmup
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache_directory,
        connect_to_server(
            target,
            TINY_SETTINGS if options.tiny else GPU_SETTINGS,
            variables={
                variable: str(Path(cache_directory, variable.lower()))
                for variable in (COMPILER_CACHE_VARIABLES if options.cold_caches else ())
            },
            log_path=get_log_path(name, options),
            timeout_s=options.startup_timeout_s,
            model=model,
        ) as server,
    ):
        row: Row = {"server": name, "workload": f"{kind}-startup", "startup_s": server.startup_s}
        try:
            result = run_pass(server.url, first_bodies, 1, options.timeout_s)
            first_chunk_s = summarize_pass(first_token_workload, result)["first_chunk_ms"] / 1000
            if server.startup_s is not None:
                row["start_to_first_token_s"] = server.startup_s + first_chunk_s
        except Exception as error:
            row["error"] = format_error(error)
        yield row | read_backend(server)
        for row in measure_workloads(
            name, server.url, model, workloads, options, force_length=force_length
        ):
            yield row | read_backend(server)


def read_backend(server: Server) -> Row:
    """Return the `backend` column, from the `handlers_engine_info` metric if the server has it."""
    with (
        suppress(OSError, HTTPException, ResponseError),
        replace(server, timeout_s=METRICS_TIMEOUT_S).open_response("/metrics") as response,
    ):
        if match := BACKEND_PATTERN.search(response.read().decode()):
            return {"backend": match[1]}
    return {}


def get_log_path(server_name: str, options: argparse.Namespace) -> Path:
    return options.output.with_name(f"{options.output.stem}-{server_name}.log")


def get_gpu_name() -> str | None:
    """Query nvidia-smi, because a CUDA context in this process would occupy GPU memory."""
    if not shutil.which("nvidia-smi"):
        return None
    command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    result = subprocess.run(command, capture_output=True, text=True)
    return result.stdout.partition("\n")[0] if result.returncode == 0 else None


def make_gpu_parser() -> argparse.ArgumentParser:
    parser = make_parser("gpu", __doc__)
    add_load_options(parser, default_timeout_s=60)
    parser.add_argument("--startup-timeout-s", type=float, default=300, help="default: %(default)s")
    parser.add_argument(
        "--tokenizer",
        default=TEXT_MODEL,
        help="a Hub id or a directory, for the text checkpoint; default: %(default)s",
    )
    parser.add_argument(
        "--checkpoint-directory",
        type=Path,
        help="keep the checkpoints here (16 GB each), and reuse those that exist",
    )
    parser.add_argument(
        "--peer-vision-model",
        metavar="MODEL",
        help="the {model} of the vision workloads for peers that cannot load our checkpoint",
    )
    parser.add_argument(
        "--cold-caches",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="start each server with empty Triton, Inductor and vLLM caches; default: on",
    )
    parser.add_argument(
        "--tiny", action="store_true", help="smoke test on a CPU, with tiny checkpoints"
    )
    return parser


def main() -> None:
    parser = make_gpu_parser()
    options, rows = parser.parse_args(), []
    targets = select_servers(parser, options, {"ours": SERVE_COMMAND})
    options.gpu = None if options.tiny else get_gpu_name()
    if not (options.gpu or options.tiny):
        parser.error("nvidia-smi found no GPU; use --tiny for a smoke test on a CPU")
    exit_on_sigterm()
    options.output.parent.mkdir(parents=True, exist_ok=True)
    for name in targets:
        get_log_path(name, options).unlink(missing_ok=True)

    @contextmanager
    def record_errors(server_name: str | None, stage: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            row = {"server": server_name, "workload": stage, "error": format_error(error)}
            record_row(rows, row, options)

    for kind, workloads in select_workloads(options.workloads).items():
        if options.tiny:
            workloads = {name: workload.shrink() for name, workload in workloads.items()}
        with record_errors(None, f"{kind}-build"), prepare_checkpoint(kind, options) as directory:
            for name, target in targets.items():
                with record_errors(name, f"{kind}-startup"):
                    for row in measure_server(
                        name, target, kind, str(directory), workloads, options
                    ):
                        record_row(rows, row, options)
    finish_run(rows, options)


def _build_checkpoint(kind: str, directory: Path, tokenizer: str, tiny: bool) -> None:
    from benchmarks.checkpoints import build_checkpoint  # imports torch, so only in the subprocess

    build_checkpoint(kind, directory, tokenizer, tiny)


if __name__ == "__main__":
    main()
