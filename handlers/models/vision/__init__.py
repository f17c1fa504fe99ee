"""Vision encoders and their shared layers."""
