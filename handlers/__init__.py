"""Custom handlers for Hugging Face Inference Endpoints.

Every import of a submodule runs this module, so it must not import torch, starlette or pydantic.
"""

from handlers.errors import (
    CheckpointError,
    GenerationError,
    HandlersError,
    OverloadedError,
    RequestError,
)
from handlers.server.host import mount_on_host
from handlers.startup import register_startup_callback

__all__ = ["CheckpointError", "GenerationError", "HandlersError", "OverloadedError", "RequestError"]

# A host only constructs the handler class, so construction has to mount the routes. Registering
# here also covers a handler.py that imports a family's class directly.
register_startup_callback(mount_on_host)
