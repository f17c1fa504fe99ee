"""The HTTP server: one ASGI app, served standalone or mounted in front of a host's routes."""

from handlers.server.entrypoints import create_app, serve
from handlers.server.process import configure_logging

__all__ = ["configure_logging", "create_app", "serve"]
