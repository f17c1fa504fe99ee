"""The playground web page."""

from handlers.server.playground.page import render_playground

__all__ = ["render_playground"]
