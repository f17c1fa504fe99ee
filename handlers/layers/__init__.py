"""Layers that models are built from, and the device backends that compute them."""
