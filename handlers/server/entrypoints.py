"""Entry points of the standalone server.

Importing `handlers.server` must stay cheap, so Starlette, uvicorn and torch are imported lazily.
"""

import logging
import math
from typing import TYPE_CHECKING

from handlers.server.process import SHUTDOWN_GRACE_S, configure_server_process

if TYPE_CHECKING:
    from handlers.base import BaseHandler
    from handlers.server.app import App

logger = logging.getLogger(__name__)


def create_app(handler: "BaseHandler") -> "App":
    from handlers.server.app import App

    return App(None, handler)


def serve(handler: "BaseHandler", host: str = "127.0.0.1", port: int = 8000) -> None:
    """Serve until SIGTERM or SIGINT, then give in-flight requests `shutdown_timeout_s`."""
    import uvicorn

    from handlers.server.app import App

    configure_server_process(handler)
    logger.info("Serving on http://%s:%d, with a playground at /playground", host, port)
    uvicorn.run(
        App(None, handler, handles_signals=True),
        host=host,
        port=port,
        log_level="warning",
        access_log=False,
        # Longer than a proxy's idle timeout, so that it never reuses a connection being closed.
        timeout_keep_alive=75,
        timeout_graceful_shutdown=math.ceil(handler.settings.shutdown_timeout_s + SHUTDOWN_GRACE_S),
        # Keep the peer's address, which uvicorn would replace with one from X-Forwarded-For.
        proxy_headers=False,
    )
