"""Helpers that call `parse_request` with the family defaults and settings as arguments."""

import pytest

from handlers.errors import RequestError
from handlers.request import Parameters, parse_request
from handlers.settings import Settings

SETTINGS = Settings()


def parse_body(body, defaults=None, **settings):
    defaults = {"max_new_tokens": 512} | (defaults or {})
    return parse_request(body, Parameters, lambda _: defaults, SETTINGS.model_copy(update=settings))


def get_request_error(body, **settings):
    with pytest.raises(RequestError) as raised:
        parse_body(body, **settings)
    return str(raised.value)


def make_user_chat(*parts):
    return [{"role": "user", "content": list(parts)}]
