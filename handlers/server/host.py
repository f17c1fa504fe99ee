"""Mounts the app in front of the routes of the host server that loads the handler."""

import logging
import os
import sys
from typing import TYPE_CHECKING, Any

from handlers.errors import CheckpointError
from handlers.server.process import configure_server_process

if TYPE_CHECKING:
    from handlers.base import BaseHandler

# Looked up in `sys.modules`, never imported: an import would create a second, unserved app.
APP_MODULES = (
    "webservice_starlette",
    "huggingface_inference_toolkit.webservice_starlette",
    "hf_serve.server",
)
HOST_PACKAGES = ("huggingface_inference_toolkit", "hf_serve")

logger = logging.getLogger(__name__)


def mount_on_host(handler: "BaseHandler") -> None:
    """Mount the routes of `handler` on the host's app. Without a host, do and import nothing."""
    if not _is_hosted():
        return
    configure_server_process(handler)
    app = _find_host_app()
    if app is None or not handler.settings.mount_routes:
        cause = "the host's app was not found" if app is None else "mount_routes is off"
        _reject_api_key(handler, cause)
        logger.warning("Serving one request at a time, without streaming: %s", cause)
        return
    if os.environ.get("UNLOAD_IDLE", "").lower() in ("1", "true"):
        _reject_api_key(handler, "UNLOAD_IDLE is set, so the host handles the first request itself")
    _install_middleware(app, handler)
    logger.info("Mounted the handler's routes in front of the host's routes")


def _is_hosted() -> bool:
    # An unrecognized host still loads the handler from the platform's repository directory.
    on_platform = __file__.startswith("/repository/") and "handlers.cli" not in sys.modules
    return on_platform or any(name in sys.modules for name in APP_MODULES + HOST_PACKAGES)


def _find_host_app() -> Any:
    apps = (getattr(sys.modules.get(name), "app", None) for name in APP_MODULES)
    return next((app for app in apps if hasattr(app, "middleware_stack")), None)


def _reject_api_key(handler: "BaseHandler", cause: str) -> None:
    if handler.settings.api_key is not None:
        handler.close()
        raise CheckpointError(
            f"api_key cannot be enforced: {cause}; fix the cause, or unset HANDLERS_API_KEY"
        )


def _install_middleware(app: Any, handler: "BaseHandler") -> None:
    """Install `App` as the outermost middleware.

    The API key then protects the host's routes too, and streamed tokens bypass its middleware.
    """
    from handlers.server.app import App

    if app.middleware_stack is None:
        app.add_middleware(App, handler=handler, handles_signals=True)
    else:  # the toolkit loads the handler after startup, when `add_middleware` raises
        app.middleware_stack = App(app.middleware_stack, handler, handles_signals=True)
    logging.getLogger("uvicorn.access").disabled = True  # query strings may contain prompts
