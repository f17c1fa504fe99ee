"""MiniCPM-V: a SigLIP encoder, a resampler over image slices and video frames, and a decoder."""

from handlers.families.minicpm.handler import EndpointHandler

__all__ = ["EndpointHandler"]
