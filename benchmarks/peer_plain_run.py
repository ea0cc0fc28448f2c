"""A plain ONNX Runtime script that loads a model and runs each sample: the baseline where there is no peer.

python benchmarks/peer_plain_run.py MODEL.onnx SAMPLES
"""

import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime


def samples(path, names):
    stored = np.load(path, mmap_mode="r")
    arrays = [stored] if isinstance(stored, np.ndarray) else [stored[name] for name in names]
    return ([array[index : index + 1] for array in arrays] for index in range(len(arrays[0])))


if __name__ == "__main__":
    session = onnxruntime.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
    inputs = [port.name for port in session.get_inputs()]
    for sample in samples(sys.argv[2], inputs):
        session.run(None, dict(zip(inputs, sample, strict=True)))
