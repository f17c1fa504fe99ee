"""Triton kernels, their launcher, and the backend that calls them."""
