"""Loading ONNX models and the data that feeds them."""
