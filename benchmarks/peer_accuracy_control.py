"""NNCF's quantization with accuracy control: the peer of `bench tune --max-mse`.

python benchmarks/peer_accuracy_control.py MODEL.onnx CALIBRATION.npy OUT.onnx MAX_MSE
"""

import os
import sys

# NNCF sends no telemetry where NNCF_CI is set.
os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "NNCF_CI": "1"}

import nncf
import numpy as np
import onnx
import onnxruntime


def main(source, calibration, target, max_mse):
    original = onnxruntime.InferenceSession(source)
    name = original.get_inputs()[0].name
    items = [({name: x[None]}, original.run(None, {name: x[None]})[0]) for x in np.load(calibration)]

    def validate(model, chosen):
        session = onnxruntime.InferenceSession(model.SerializeToString())
        # NNCF divides by the float model's score, so that cannot be zero.
        scores = [1 - float(np.mean((session.run(None, feeds)[0] - wanted) ** 2)) for feeds, wanted in chosen]
        return float(np.mean(scores)), scores

    data = nncf.Dataset(items, lambda item: item[0])
    model = nncf.quantize_with_accuracy_control(
        onnx.load(source), data, data, validate, max_drop=float(max_mse), preset=nncf.QuantizationPreset.MIXED
    )
    onnx.save(model, target)


if __name__ == "__main__":
    main(*sys.argv[1:])
