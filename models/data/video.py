"""The frames of a video file."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2

from npubench.errors import InputError
from npubench.models.data.display_matrix import is_mirrored
from npubench.models.graph import Array

_FFMPEG_QUIET = "-8"


def count_frames(path: Path) -> tuple[int, int]:
    """Count the frames that decode, and those that the container announces."""
    with _opened(path) as capture:
        announced = int(capture.get(cv2.CAP_PROP_FRAME_COUNT))
        count = sum(1 for _ in iter(capture.grab, False))
    if not count:
        raise InputError(f"Cannot decode the video {path}. Convert it to H.264, or to a folder of frames.")
    return count, announced


def read_frames(path: Path) -> Iterator[Array]:
    """RGB frames, turned and mirrored as a player shows them."""
    mirrored = is_mirrored(path)
    with _opened(path) as capture:
        # OpenCV turns a frame so that its rows run the right way. A mirror leaves them in reverse order.
        rows_axis = 1 if capture.get(cv2.CAP_PROP_ORIENTATION_META) % 180 else 0
        while capture.grab():
            frame = cv2.cvtColor(capture.retrieve()[1], cv2.COLOR_BGR2RGB)
            yield cv2.flip(frame, rows_axis) if mirrored else frame


@contextmanager
def _opened(path: Path) -> Iterator[cv2.VideoCapture]:
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", _FFMPEG_QUIET)
    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_ERROR)
    capture = cv2.VideoCapture(str(path), cv2.CAP_FFMPEG)
    try:
        yield capture
    finally:
        capture.release()
