import pytest

from tests.cli.batch.helpers import EchoEndpoint, encode_requests


@pytest.fixture
def endpoint(start_server):
    endpoint = EchoEndpoint()
    endpoint.url = start_server(endpoint)
    return endpoint


@pytest.fixture
def input_path(tmp_path):
    path = tmp_path / "requests.jsonl"
    path.write_bytes(encode_requests("abc"))
    return path


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "responses.jsonl"


@pytest.fixture
def journal_path(tmp_path):
    return tmp_path / "responses.jsonl.journal"


@pytest.fixture
def run_batch(run_cli, input_path, output_path):
    """`run_batch(target, *options)` runs in-process. `data` first replaces the input file."""

    def invoke_batch(target, *options, data=None):
        if data is not None:
            input_path.write_bytes(data)
        return run_cli("batch", target, input_path, "-o", output_path, *options)

    return invoke_batch
