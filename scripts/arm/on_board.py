"""Run converted models through real ncnn. This runs on the board, which has only ncnn and numpy.

Each argument is a folder with job.json and feeds.npz, and gets outputs.npz.
"""

import json
import sys
from pathlib import Path

import ncnn
import numpy as np


def run(folder: Path) -> None:
    job, feeds = json.loads((folder / "job.json").read_text()), dict(np.load(folder / "feeds.npz"))
    net = ncnn.Net()
    for option, value in job["options"].items():
        setattr(net.opt, option, value)
    if net.load_param(job["param"]) or net.load_model(job["bin"]):
        sys.exit(f"ncnn could not load {job['param']}")
    outputs: dict[str, list[np.ndarray]] = {blob: [] for blob in job["outputs"]}
    for sample in zip(*feeds.values(), strict=True):
        with net.create_extractor() as extractor:
            for blob, batch in zip(feeds, sample, strict=True):
                mat = ncnn.Mat(batch, batch_index=0) if len(batch) > 1 else ncnn.Mat(batch[0]).clone()
                extractor.input(blob, mat)
            for blob, values in outputs.items():
                code, mat = extractor.extract(blob)
                if code:
                    sys.exit(f"ncnn could not compute {blob} of {job['param']}")
                values.append(np.array(mat.numpy(batch_index=0) if mat.n > 1 else np.asarray(mat)[None]))
    np.savez(folder / "outputs.npz", **outputs)


for argument in sys.argv[1:]:
    run(Path(argument))
