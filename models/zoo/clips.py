"""The data of the built-in workloads: made-up video with known alpha, and faces."""

from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from npubench.models.graph import Array

Box = tuple[int, int, int, int]

# The head and shoulders in scikit-image's astronaut.png, as x and y in turn (model-labelled).
_OUTLINE = """
    26 345  36 312  41 290  52 268  63 248  95 222  112 205  114 188  122 182  130 165  146 153  165 149
    184 149  182 133  174 128  170 118  159 107  154 85  156 62  168 47  188 36  198 26  214 19  235 16
    254 21  272 29  288 44  297 65  301 88  297 108  287 123  277 130  274 135  267 137  259 158  256 173
    276 188  294 208  304 234  322 244  340 264  352 290  359 320  363 345
"""
_PORTRAIT_BOX = (0, 0, 390, 345)
_PORTRAIT_SIZE = (130, 115)
_BACKDROP_SIZE = (256, 256)

# Each role's backdrop and seed. Training never sees the backdrop of the evaluation clip.
_CLIPS = {"input": ("motorcycle_left.png", 1), "calib": ("coffee.png", 2)}
_FACE_SIZE = 128
# Left, top and side of squares around the face in astronaut.png.
_FACES = {"input": [(130, 10, 190), (120, 0, 220)], "calib": [(140, 25, 170), (100, 0, 250), (125, 20, 200)]}


@dataclass(frozen=True)
class MattingClip:
    """A synthetic clip with its true matte.

    Frames x height x width x channels, in 0..1. `foreground` counts only where `alpha` is not 0.
    """

    frames: Array
    foreground: Array
    alpha: Array


def photo(name: str, size: tuple[int, int] = _BACKDROP_SIZE, box: Box | None = None) -> Array:
    """One of the photos that come with scikit-image, as RGB in 0..1."""
    with (files("skimage") / "data" / name).open("rb") as file, Image.open(file) as image:
        part = image.convert("RGB").crop(box)
    return np.asarray(part.resize(size, Image.Resampling.BOX), np.float32) / np.float32(255)


def portrait() -> Array:
    """The subject as RGBA, with a soft edge."""
    mask = np.zeros((_PORTRAIT_BOX[3], _PORTRAIT_BOX[2]), np.float32)
    cv2.fillPoly(mask, [np.array(_OUTLINE.split(), np.int32).reshape(-1, 2)], (1,))
    alpha = cv2.resize(cv2.GaussianBlur(mask, (0, 0), 1.5), _PORTRAIT_SIZE, interpolation=cv2.INTER_AREA)
    return np.dstack([photo("astronaut.png", _PORTRAIT_SIZE, _PORTRAIT_BOX), alpha.clip(0, 1)])


def film(subject: Array, backdrop: Array, length: int, size: int, random: np.random.Generator) -> MattingClip:
    """Make a clip in which `subject` sways on the lower edge of the frame, before a panning `backdrop`."""
    height, width = subject.shape[:2]
    zoom, backdrop_zoom = random.uniform(0.75, 1.2) * size / width, random.uniform(0.6, 1.2)
    phase, speed = random.uniform(0, 2 * np.pi), random.uniform(0.2, 0.6)
    stand = np.array([random.uniform(0.35, 0.65), random.uniform(1.0, 1.1)]) * size
    gaze, pan = random.uniform(0.35, 0.65, 2) * backdrop.shape[1::-1], random.uniform(-2, 2, 2)
    subjects, backdrops = [], []
    for time in range(length):
        sway = np.sin(phase + speed * time)
        pose = _placement((width / 2, height), stand + np.array([0.06 * size * sway, 0]), 7 * sway, zoom)
        # Repeating the edge continues the body below the photo.
        subjects.append(cv2.warpAffine(subject, pose, (size, size), borderMode=cv2.BORDER_REPLICATE))
        view = _placement(tuple(gaze + pan * time), np.full(2, size / 2), 0, backdrop_zoom)
        backdrops.append(cv2.warpAffine(backdrop, view, (size, size), borderMode=cv2.BORDER_REFLECT))
    foreground, alpha = np.split(np.stack(subjects), [3], axis=-1)
    return MattingClip(foreground * alpha + np.stack(backdrops) * (1 - alpha), foreground, alpha)


def _placement(anchor: tuple[float, ...], target: Array, degrees: float, zoom: float) -> Array:
    matrix: Array = cv2.getRotationMatrix2D(anchor, degrees, zoom)
    matrix[:, 2] += target - anchor
    return matrix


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
