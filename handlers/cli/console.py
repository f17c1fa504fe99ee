"""Console output and error reporting. Results go to stdout, diagnostics to stderr."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import typer
from rich.console import Console

from handlers.errors import HandlersError

console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


class CommandError(HandlersError):
    """A fatal command error. The message states the cause and the fix."""


def handle_cli_errors(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap `command` so that a user error prints one line and exits with status 1."""

    @wraps(command)
    def wrapper(*args: Any, **kwargs: Any) -> None:
        try:
            command(*args, **kwargs)
        except BrokenPipeError:
            raise  # stdout was closed, as by `| head`. Typer exits silently.
        except (HandlersError, OSError) as error:
            console.print(f"Error: {error}", style="red")
            raise typer.Exit(1) from None

    return wrapper
