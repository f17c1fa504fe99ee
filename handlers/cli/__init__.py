"""The `handlers` command. torch is not imported until a command loads a model."""

from handlers.cli.main import app

__all__ = ["app"]
