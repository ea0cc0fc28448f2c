"""One sample's scores at its task, against a label or the reference's answer."""

from math import nan

import numpy as np

from npubench.models.graph import Array
from npubench.quant.metrics.outputs import decibels, distance, in_top

#: Each metric's values: one for a picture or a matte, and one for each row of a batch of class scores.
Scores = dict[str, list[float]]

PROPORTIONS = frozenset({"top1", "top5"})
_SSIM_WINDOW = 7


def pixels(tensor: Array, value_range: tuple[float, float] = (0.0, 1.0)) -> Array:
    """A batch of pictures in either layout as NHWC, clipped to 0..1 as a screen would show it."""
    tensor = np.asarray(tensor, np.float32)
    if tensor.ndim == 3 and min(tensor.shape[0], tensor.shape[2]) > 4:
        tensor = tensor[..., None]
    tensor = tensor.reshape((1,) * (4 - tensor.ndim) + tensor.shape)
    if tensor.shape[1] <= 4 or tensor.shape[3] > 4:
        tensor = tensor.transpose(0, 2, 3, 1)
    low, high = value_range
    return np.clip((tensor - low) / (high - low), 0, 1)


def classification_scores(scores: Array, classes: Array) -> Scores:
    classes = np.ravel(classes)
    scores = scores.reshape(len(classes), -1)
    counts = [1, 5] if scores.shape[1] > 5 else [1]
    return {f"top{count}": in_top(scores, classes, count).astype(float).tolist() for count in counts}


def picture_scores(picture: Array, truth: Array, value_range: tuple[float, float]) -> Scores:
    from skimage.metrics import structural_similarity

    if not np.isfinite(picture).all():
        return {"psnr": [nan], "ssim": [nan]}
    picture, truth = pixels(picture, value_range), pixels(truth, value_range)
    scores = {"psnr": [decibels(1.0, distance(truth, picture).mse)]}
    if min(picture.shape[1:3]) >= _SSIM_WINDOW:
        scores["ssim"] = [
            float(structural_similarity(*pair, win_size=_SSIM_WINDOW, data_range=1.0, channel_axis=2))  # type: ignore[no-untyped-call]
            for pair in zip(truth, picture, strict=True)
        ]
    return scores


def matte_scores(alpha: Array, truth: Array) -> Scores:
    if not np.isfinite(alpha).all():
        return {"mae": [nan], "iou": [nan]}
    alpha, truth = alpha.ravel(), np.ravel(truth).astype(np.float32)
    found, wanted = alpha > 0.5, truth > 0.5
    union = np.count_nonzero(found | wanted)
    return {
        "mae": [float(np.abs(alpha - truth).mean(dtype=np.float64))],
        "iou": [float(np.count_nonzero(found & wanted) / union) if union else 1.0],
    }
