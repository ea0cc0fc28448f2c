"""The ncnn model format, and the arithmetic of its Arm build."""
