"""Fixtures that the engine and worker tests share."""

import time
from functools import cache

import pytest

from handlers.families.text import EndpointHandler
from tests.engine.checkpoints import build_checkpoint


@pytest.fixture(scope="session")
def saved_model(tmp_path_factory):
    """`saved_model(name)` returns a checkpoint directory and the transformers model saved in it."""

    @cache
    def save_model(name):
        directory = tmp_path_factory.mktemp(name)
        return directory, build_checkpoint(directory, name)

    return save_model


@pytest.fixture
def load_handler(saved_model):
    """`load_handler(name, **settings)` returns a new handler, which is checked for leaks."""
    handlers = []

    def load(name="llama", **settings):
        settings = {"dtype": "float32", "kv_cache_tokens": 4096} | settings
        handlers.append(EndpointHandler(saved_model(name)[0], **settings))
        return handlers[-1]

    yield load
    try:
        for handler in handlers:
            if handler.engine.is_alive:
                wait_until_freed(handler)
    finally:
        for handler in handlers:
            handler.close()


def wait_until_freed(handler, timeout_s=20):
    """A step in flight holds blocks and sampling state until after the response is sent."""
    engine, deadline = handler.engine, time.monotonic() + timeout_s
    while engine.get_stats().num_used_blocks or engine.model_runner.sampler.state.num_rows:
        assert time.monotonic() < deadline, "KV blocks or sampling state have leaked"
        time.sleep(0.002)
