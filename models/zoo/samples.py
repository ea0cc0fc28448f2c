"""The data that a built-in workload uses when the user gives none."""

from pathlib import Path

import numpy as np
from PIL import Image

from npubench.models.graph import Array
from npubench.models.zoo.clips import film, photo, portrait

# Each role's backdrop and seed. Training never sees the backdrop of the evaluation clip.
_CLIPS = {"input": ("motorcycle_left.png", 1), "calib": ("coffee.png", 2)}
_FACE_SIZE = 128
# Left, top and side of squares around the face in astronaut.png.
_FACES = {"input": [(130, 10, 190), (120, 0, 220)], "calib": [(140, 25, 170), (100, 0, 250), (125, 20, 200)]}


def write_clips(folder: Path, size: int, length: int) -> None:
    """Write the frames of each role into a folder of its name, and the true mattes of `input`."""
    for role, (backdrop, seed) in _CLIPS.items():
        clip = film(portrait(), photo(backdrop), length, size, np.random.default_rng(seed))
        _write_frames(folder / role, clip.frames)
        if role == "input":
            np.save(folder / "mattes.npy", clip.alpha.transpose(0, 3, 1, 2))


def write_faces(folder: Path) -> None:
    """Write the face images of each role."""
    for role, squares in _FACES.items():
        boxes = [(left, top, left + side, top + side) for left, top, side in squares]
        _write_frames(
            folder / role, np.stack([photo("astronaut.png", (_FACE_SIZE,) * 2, box) for box in boxes])
        )


def _write_frames(folder: Path, frames: Array) -> None:
    folder.mkdir(parents=True)
    for index, frame in enumerate(np.rint(frames * 255).astype(np.uint8)):
        Image.fromarray(frame).save(folder / f"{index:03}.png", compress_level=1)
