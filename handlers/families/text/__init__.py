"""Text-only causal language models and their LoRA adapters."""

from handlers.families.text.handler import EndpointHandler

__all__ = ["EndpointHandler"]
