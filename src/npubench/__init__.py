"""Latency and accuracy of an ONNX model on edge backends."""

import os

# ONNX Runtime reads this once, when it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
