"""Kimi-VL."""

from handlers.families.kimi_vl.handler import EndpointHandler

__all__ = ["EndpointHandler"]
