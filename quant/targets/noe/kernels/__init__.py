"""Each operator's integer arithmetic, written as ONNX nodes that compute it exactly."""
