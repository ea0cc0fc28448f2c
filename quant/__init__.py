"""Reduced-precision arithmetic: calibration, plans, lowering and error metrics."""
