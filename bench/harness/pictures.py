"""A backend's answer as a picture."""

from pathlib import Path

import numpy as np
from PIL import Image

from npubench.bench.workload.prepared import Task
from npubench.files import replacing
from npubench.models.graph import Array, Tensors
from npubench.quant.metrics.tasks import pixels

_GREEN = np.array([120, 255, 155], np.float32) / 255


def render(task: Task, outputs: Tensors) -> Array | None:
    """The picture, the green-screen composite or the bare matte, as uint8 HWC."""
    if task.kind == "classification":
        return None
    if task.kind == "picture":
        picture = pixels(outputs[task.output], task.value_range)[0]
    else:
        picture = pixels(outputs[task.output])[0, ..., :1]
        if task.foreground:
            foreground = pixels(outputs[task.foreground], task.value_range)[0, ..., :3]
            picture = foreground * picture + (1 - picture) * _GREEN
    rendered: Array = np.rint(np.nan_to_num(picture) * 255).astype(np.uint8)
    return rendered[..., :3] if rendered.shape[2] >= 3 else rendered[..., 0]


def write_picture(picture: Array, path: Path) -> None:
    with replacing(path) as scratch:
        Image.fromarray(picture).save(scratch)
