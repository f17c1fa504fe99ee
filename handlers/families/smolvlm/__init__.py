"""SmolVLM and Idefics3."""

from handlers.families.smolvlm.handler import EndpointHandler

__all__ = ["EndpointHandler"]
