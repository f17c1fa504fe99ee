"""OpenCUA, a computer-use agent model."""

from handlers.families.opencua.handler import EndpointHandler

__all__ = ["EndpointHandler"]
