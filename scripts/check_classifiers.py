"""Compare the built-in classifiers with PyTorch's exports of the same timm models.

Example:
  uv run python scripts/check_classifiers.py exports/resnet18.onnx exports/mobilenetv3.onnx
"""

import argparse
import sys
from pathlib import Path

import numpy as np

from npubench.models.executor import Executor
from npubench.models.loading import load_model
from npubench.models.zoo.catalog import BUILT_INS

LARGEST_DIFFERENCE = 1e-4


def agrees(export: Path) -> bool:
    ours, theirs = (load_model(path).graph for path in (BUILT_INS[export.stem].model_path(), export))
    feeds = {"input": np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)}
    same_operators = [node.op for node in ours.nodes] == [node.op for node in theirs.nodes]
    difference = np.abs(Executor(ours).run(feeds)["logits"] - Executor(theirs).run(feeds)["logits"]).max()
    print(f"{export.stem}: same operators: {same_operators}; logits differ by {difference:.1e}")
    return same_operators and bool(difference < LARGEST_DIFFERENCE)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("exports", nargs="+", type=Path, help="files named after a built-in model")
    sys.exit(list(map(agrees, parser.parse_args().exports)).count(False) > 0)
