"""The entry point that Inference Endpoints imports."""

import sys
from pathlib import Path

# Some hosts do not add the repository directory to `sys.path`.
if str(Path(__file__).resolve().parent) not in sys.path:
    sys.path.insert(0, str(Path(__file__).resolve().parent))

from handlers.families import EndpointHandler

__all__ = ["EndpointHandler"]
