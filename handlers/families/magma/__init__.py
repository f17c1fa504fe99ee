"""Magma: a ConvNeXt encoder and a Llama 3 decoder for UI grounding and robot control."""

from handlers.families.magma.handler import EndpointHandler

__all__ = ["EndpointHandler"]
