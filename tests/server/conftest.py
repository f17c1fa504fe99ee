import threading
from contextlib import ExitStack

import pytest

from handlers.processing.output_parser import OutputParser, ParsedDelta
from handlers.server import create_app
from tests.server.servers import serve_in_thread


@pytest.fixture(scope="session")
def handler(tiny_handler):
    return tiny_handler("smolvlm", overlap=False)  # so that one step permit yields one token


@pytest.fixture(scope="session")
def url(handler):
    with serve_in_thread(create_app(handler)) as url:
        yield url


@pytest.fixture
def start_server(handler, monkeypatch):
    """`start_server(**settings)` starts another server on the same model and returns its URL."""

    def start_with_settings(**settings):
        updated_settings = type(handler.settings)(**handler.settings.model_dump() | settings)
        monkeypatch.setattr(handler, "settings", updated_settings)
        return stack.enter_context(serve_in_thread(create_app(handler)))

    with ExitStack() as stack:
        yield start_with_settings


@pytest.fixture
def mock_output(handler, monkeypatch):
    """`mock_output(content, reasoning, **fields)` sets the parsed output of every completion."""

    def install_parser(content, reasoning="", **fields):
        class MockParser(OutputParser):
            def parse_delta(self, text, *, final):
                return ParsedDelta(content, reasoning) if final else ParsedDelta()

            def extract_fields(self, token_ids):
                return dict(fields)

        monkeypatch.setattr(handler, "create_output_parser", lambda *_: MockParser())

    return install_parser


@pytest.fixture
def step_permits(handler, monkeypatch):
    """A semaphore that the engine must acquire before each step."""
    permits, execute_model = threading.Semaphore(0), handler.engine.model_runner.execute_model

    def execute_with_permit(chunks):
        assert permits.acquire(timeout=60)
        return execute_model(chunks)

    monkeypatch.setattr(handler.engine.model_runner, "execute_model", execute_with_permit)
    yield permits
    permits.release(10**5)
