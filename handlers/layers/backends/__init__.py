"""Device-specific implementations of the layer operations: torch, CPU and Triton."""
