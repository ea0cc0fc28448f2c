"""ONNX Runtime's own quantizer, MinMax and per channel: the peer of `bench quantize`.

python benchmarks/peer_quantize_static.py MODEL.onnx CALIBRATION OUT.onnx [INPUT_NAME]
"""

import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
from onnxruntime.quantization import CalibrationDataReader, quantize_static


class Reader(CalibrationDataReader):
    def __init__(self, path, name="input"):
        stored = np.load(path)
        arrays = {name: stored} if isinstance(stored, np.ndarray) else dict(stored)
        count = len(next(iter(arrays.values())))
        self.samples = ({name: array[i : i + 1] for name, array in arrays.items()} for i in range(count))

    def get_next(self):
        return next(self.samples, None)


if __name__ == "__main__":
    quantize_static(sys.argv[1], sys.argv[3], Reader(sys.argv[2], *sys.argv[4:]), per_channel=True)
