"""The error for input that exceeds a configured limit."""

from handlers.errors import RequestError
from handlers.settings import Settings


def make_limit_error(field: str, actual: str, settings: Settings, setting: str) -> RequestError:
    return RequestError(
        f"{field}: {actual}, but the limit is {getattr(settings, setting):,}; "
        f"send less, or raise the `{setting}` setting"
    )
