"""Tiny random checkpoints, one module per family.

Each module defines `build_checkpoint(directory) -> dict`, which writes the checkpoint and returns
the settings required to load it, and `CONTROL_TOKENS`, its turn and media tokens.
"""
