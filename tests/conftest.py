import os
from functools import cache

import pytest

from tests.tiny.registry import get_tiny_module

TINY_SETTINGS = {"dtype": "float32", "kv_cache_tokens": 32768}


def pytest_configure():
    # Keep the developer's HANDLERS_* environment variables out of the handlers under test.
    for name in [name for name in os.environ if name.startswith("HANDLERS_")]:
        del os.environ[name]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory):
    """`tiny_checkpoint(family)` returns a shared directory and its required settings."""

    @cache
    def get_checkpoint(family):
        checkpoint_directory = tmp_path_factory.mktemp(family)
        return checkpoint_directory, get_tiny_module(family).build_checkpoint(checkpoint_directory)

    return get_checkpoint


@pytest.fixture(scope="session")
def tiny_handler(tiny_checkpoint):
    """`tiny_handler(family, **settings)` returns a shared float32 handler."""
    from handlers.families import EndpointHandler

    handlers = {}

    def get_handler(family, **settings):
        key = repr((family, sorted(settings.items())))
        if key not in handlers:
            checkpoint_directory, required_settings = tiny_checkpoint(family)
            handlers[key] = EndpointHandler(
                checkpoint_directory, **TINY_SETTINGS | required_settings | settings
            )
        return handlers[key]

    yield get_handler
    for handler in handlers.values():
        handler.close()
