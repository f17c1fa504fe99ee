"""The Typer application and its command table."""

from collections.abc import Callable

import typer

from handlers.cli.batch import run_batch
from handlers.cli.bundle import create_bundle
from handlers.cli.console import handle_cli_errors
from handlers.cli.deploy import deploy_model
from handlers.cli.run import run_prompt
from handlers.cli.serve import serve_model
from handlers.cli.verify import verify_model

COMMANDS: dict[str, Callable[..., None]] = {
    "run": run_prompt,
    "serve": serve_model,
    "batch": run_batch,
    "bundle": create_bundle,
    "deploy": deploy_model,
    "verify": verify_model,
}

app = typer.Typer(
    help="Run, serve and deploy models with handlers for Hugging Face Inference Endpoints.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # Rich tracebacks can print locals, including access tokens.
)
for name, command in COMMANDS.items():
    app.command(name)(handle_cli_errors(command))
