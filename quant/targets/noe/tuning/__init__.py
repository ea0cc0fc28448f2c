"""Tuning for the Cix NPU: its passes, and the multipliers that it holds exactly."""
