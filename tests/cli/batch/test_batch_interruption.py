"""Signals, write errors, concurrent runs and concurrent edits lose no stored response."""

import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tests.cli.batch.helpers import encode_requests, read_texts, wait_until

ROOT = Path(__file__).parents[3]
TEXTS = [str(index) for index in range(300)]
# A write beyond RLIMIT_FSIZE is partial and then fails, as on a full disk.
LAUNCHER = """
import resource, signal, sys
from handlers.cli import app
import handlers.cli.remote, handlers.request
signal.signal(signal.SIGINT, signal.default_int_handler)
if max_file_bytes := int(sys.argv.pop(1)):
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
app()
"""


@pytest.fixture
def start_batch(run_cli, endpoint, input_path, output_path):
    """`start_batch()` runs the command in a subprocess. `run_cli` skips if Typer is missing."""
    processes = []

    def start_process(*options, max_file_bytes=0):
        arguments = [max_file_bytes, "batch", endpoint.url, input_path, "-o", output_path, *options]
        command = [sys.executable, "-B", "-c", LAUNCHER, *map(str, arguments)]
        processes.append(subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True))
        return processes[-1]

    yield start_process
    for process in processes:
        process.kill()
        process.communicate()


@pytest.fixture
def response_gate():
    yield (gate := threading.Event())
    gate.set()


def count_responses(path):
    return path.read_bytes().count(b'"}]}}\n') if path.exists() else 0


@pytest.mark.parametrize(
    ("signal_number", "exit_code"),
    [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)],
)
def test_signal_during_a_slow_request_loses_no_response(
    start_batch,
    run_batch,
    endpoint,
    input_path,
    output_path,
    journal_path,
    response_gate,
    signal_number,
    exit_code,
):
    input_path.write_bytes(encode_requests(TEXTS))
    endpoint.hooks["2"] = response_gate.wait
    process = start_batch("--concurrency", 8)
    wait_until(lambda: count_responses(journal_path) == 299)
    assert read_texts(output_path) == ["0", "1"]

    for options in ([], ["--restart"]):
        result = run_batch(endpoint.url, *options)
        assert result.exit_code == 1 and "another `handlers batch` is writing" in result.stderr
    process.send_signal(signal_number)
    stderr = process.communicate(timeout=120)[1]
    assert process.returncode == exit_code
    assert signal_number == signal.SIGKILL or "299 responses are saved" in stderr

    assert len(endpoint.pop_received_inputs()) == 300
    endpoint.hooks.clear()
    assert run_batch(endpoint.url).exit_code == 0
    assert endpoint.received_inputs == ["2"] and read_texts(output_path) == TEXTS


def test_full_disk_loses_only_the_response_being_written(
    start_batch, run_batch, endpoint, input_path, output_path
):
    input_path.write_bytes(encode_requests(TEXTS[:40]))
    process = start_batch("--concurrency", 1, max_file_bytes=2000)
    stderr = process.communicate(timeout=120)[1]
    assert process.returncode == 1 and "cannot write" in stderr and "Traceback" not in stderr
    assert 1 < len(endpoint.received_inputs) < 40

    assert run_batch(endpoint.url).exit_code == 0
    assert len(endpoint.received_inputs) == 41 and read_texts(output_path) == TEXTS[:40]


def test_full_disk_during_replacement_keeps_the_output(
    start_batch, run_batch, endpoint, input_path, output_path
):
    run_batch(endpoint.url, data=encode_requests(TEXTS[:40]))
    input_path.write_bytes(encode_requests(["new", *TEXTS[:40]]))
    process = start_batch(max_file_bytes=2000)
    assert "cannot write" in process.communicate(timeout=120)[1] and process.returncode == 1
    assert read_texts(output_path) == TEXTS[:40] and not list(output_path.parent.glob(".*.tmp"))

    assert run_batch(endpoint.url).exit_code == 0
    assert len(endpoint.received_inputs) == 41 and read_texts(output_path) == ["new", *TEXTS[:40]]


def test_fatal_error_waits_for_requests_in_flight_and_cancels_retries(
    run_batch, endpoint, output_path, monkeypatch, response_gate
):
    from handlers.cli.remote import RemoteHandler

    cancel_retries = RemoteHandler.cancel_retries
    monkeypatch.setattr(
        RemoteHandler, "cancel_retries", lambda self: (cancel_retries(self), response_gate.set())
    )
    endpoint.hooks = {"a": lambda: (401, {}), "b": response_gate.wait, "c": lambda: (503, {})}
    result = run_batch(endpoint.url)
    assert result.exit_code == 1 and "401" in result.stderr
    endpoint.hooks.clear()
    endpoint.pop_received_inputs()

    assert run_batch(endpoint.url).exit_code == 0
    assert endpoint.pop_received_inputs() == ["a", "c"] and read_texts(output_path) == list("abc")


@pytest.mark.parametrize("new_texts", ["a", "abcd", "aXc", "cba"])
def test_input_modified_during_the_run_is_an_error(
    run_batch, endpoint, input_path, output_path, new_texts
):
    def pad_requests(texts):  # Each line exceeds the read buffer, so the run reads the new data.
        return encode_requests(texts).replace(b"{", b" " * 2**20 + b"{")

    endpoint.hooks["a"] = lambda: input_path.write_bytes(pad_requests(new_texts))
    result = run_batch(endpoint.url, "--concurrency", 1, data=pad_requests("abc"))
    assert result.exit_code == 1 and "was modified during the run" in result.stderr
    endpoint.hooks.clear()

    assert run_batch(endpoint.url).exit_code == 0
    assert read_texts(output_path) == list(new_texts)
    assert endpoint.pop_received_inputs() == sorted(new_texts)


@pytest.mark.parametrize("modify_output", [Path.unlink, lambda path: path.write_bytes(b'{"dig')])
def test_output_modified_during_the_run_is_restored(
    run_batch, endpoint, output_path, modify_output
):
    endpoint.hooks["c"] = lambda: modify_output(output_path)
    assert run_batch(endpoint.url, "--concurrency", 1).exit_code == 0
    assert read_texts(output_path) == list("abc")


def test_earlier_records_deleted_during_the_run_are_an_error(run_batch, endpoint, output_path):
    run_batch(endpoint.url)
    endpoint.hooks["d"] = lambda: output_path.write_bytes(b"")
    result = run_batch(endpoint.url, data=encode_requests("abcd"))
    assert result.exit_code == 1 and "3 of 4 records are missing" in result.stderr
    assert run_batch(endpoint.url).exit_code == 0 and read_texts(output_path) == list("abcd")


@pytest.mark.parametrize("num_completed_renames", [0, 1])
def test_crash_between_replacements_loses_no_response(
    run_batch, endpoint, output_path, monkeypatch, num_completed_renames
):
    run_batch(endpoint.url)
    replace_path, destinations = Path.replace, []

    def replace_or_exit(path, destination):
        if len(destinations) == num_completed_renames:
            raise SystemExit(9)
        destinations.append(replace_path(path, destination))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_or_exit)
        assert run_batch(endpoint.url, data=encode_requests("Xca")).exit_code == 9
    assert run_batch(endpoint.url, data=encode_requests("abcX")).exit_code == 0
    assert read_texts(output_path) == list("abcX") and len(endpoint.received_inputs) == 4
