"""ONNX Runtime's own error by layer, from the float model: the peer of `bench analyze`.

python benchmarks/peer_qdq_loss_debug.py MODEL.onnx SAMPLES
"""

import sys

from peer_quantize_static import Reader, quantize_static

# isort: split
from onnxruntime.quantization import qdq_loss_debug as debug


def activations(model, data):
    debug.modify_model_output_intermediate_tensors(model, "tapped.onnx")
    return debug.collect_activations("tapped.onnx", Reader(data))


if __name__ == "__main__":
    model, data = sys.argv[1:]
    quantize_static(model, "int8.onnx", Reader(data), per_channel=True)
    print(debug.compute_weight_error(debug.create_weight_matching(model, "int8.onnx")))
    matching = debug.create_activation_matching(activations("int8.onnx", data), activations(model, data))
    print(debug.compute_activation_error(matching))
