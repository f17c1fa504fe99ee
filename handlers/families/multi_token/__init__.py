"""multi_token and SonicVerse: a base LLM, a LoRA adapter, and an encoder with its projector."""

from handlers.families.multi_token.handler import EndpointHandler

__all__ = ["EndpointHandler"]
