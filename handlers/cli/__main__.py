"""Entry point for `python -m handlers.cli`, which works in a checkout without installation."""

from handlers.cli import app

app(prog_name="handlers")
