"""The supported model families."""

from handlers.families.registry import FAMILIES, TEXT, EndpointHandler, Family, detect_family

__all__ = ["FAMILIES", "TEXT", "EndpointHandler", "Family", "detect_family"]
