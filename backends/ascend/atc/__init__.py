"""The simulated model converter."""
