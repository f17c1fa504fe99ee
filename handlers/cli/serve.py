"""`handlers serve`: serve the endpoint's routes on a local port."""

from contextlib import closing
from typing import Annotated

import typer

from handlers.cli.options import ModelArgument, SettingsOption, load_handler


def serve_model(
    model: ModelArgument,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on.")] = 8000,
    host: Annotated[
        str, typer.Option(help="The bind address. Set HANDLERS_API_KEY unless it is loopback.")
    ] = "127.0.0.1",
    assignments: SettingsOption = None,
) -> None:
    """Serve a model over HTTP, with the TGI and OpenAI routes and a playground."""
    from handlers import server

    server.configure_logging()
    with closing(load_handler(model, assignments)) as handler:
        server.serve(handler, host, port)
