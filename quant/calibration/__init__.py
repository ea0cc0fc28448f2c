"""Observing tensors' values, and choosing their ranges."""
