"""The frames of a video file."""

import os
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import BinaryIO

import cv2

from npubench.errors import InputError
from npubench.models.graph import Array

_FFMPEG_QUIET = "-8"

# Where a box's content starts and ends in the file.
_Span = tuple[int, int]
# Reads a box's header, given the end of its parent: the box's type, and its own end.
_Header = Callable[[BinaryIO, int], tuple[bytes, int]]

_EBML = b"\x1a\x45\xdf\xa3"
# Matroska's Segment, Tracks, TrackEntry, Video, Projection and ProjectionPoseYaw.
_YAW = [bytes.fromhex(name) for name in ("18538067", "1654ae6b", "ae", "e0", "7670", "7673")]
# ISO 14496-12: the matrix's offset in each header, for versions 0 and 1.
_MATRIX_AT = {b"mvhd": (36, 48), b"tkhd": (40, 52)}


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


def is_mirrored(path: Path) -> bool:
    """Whether a video's first track is shown mirrored, which OpenCV does not tell.

    Only MP4, MOV and Matroska files can say so.
    """
    with path.open("rb") as file:
        whole = (0, path.stat().st_size)
        try:
            return _matroska_mirrored(file, whole) if file.read(4) == _EBML else _mp4_mirrored(file, whole)
        except (struct.error, IndexError):
            # Another container, or a damaged end after frames that decode.
            return False


def _mp4_mirrored(file: BinaryIO, whole: _Span) -> bool:
    for track in _find(file, _mp4_header, whole, [b"moov", b"trak"]):
        handlers = _find(file, _mp4_header, track, [b"mdia", b"hdlr"])
        if any(_start_of(file, handler)[8:12] == b"vide" for handler in handlers):
            determinants = []
            for parent, names in ((whole, [b"moov", b"mvhd"]), (track, [b"tkhd"])):
                content = _start_of(file, next(_find(file, _mp4_header, parent, names), (0, 0)))
                a, b, _, c, d = struct.unpack_from(">5i", content, _MATRIX_AT[names[-1]][content[0]])
                determinants.append(a * d - b * c)
            return bool(prod(determinants) < 0)
    return False


def _matroska_mirrored(file: BinaryIO, whole: _Span) -> bool:
    """A flat image that is turned half way about its upright axis shows its back."""
    for span in _find(file, _ebml_header, whole, _YAW):
        content = _start_of(file, span)
        return bool(abs(struct.unpack(">f" if len(content) == 4 else ">d", content)[0]) == 180)
    return False


def _find(file: BinaryIO, header: _Header, parent: _Span, names: list[bytes]) -> Iterator[_Span]:
    """The boxes at the path `names` below `parent`."""
    position, end = parent
    while position < end:
        file.seek(position)
        name, position = header(file, end)
        span = (file.tell(), min(position, end))
        if position < span[0]:
            return
        if name == names[0]:
            yield from _find(file, header, span, names[1:]) if names[1:] else [span]


def _mp4_header(file: BinaryIO, end: int) -> tuple[bytes, int]:
    start = file.tell()
    size, name = struct.unpack(">I4s", file.read(8))
    if size == 1:
        (size,) = struct.unpack(">Q", file.read(8))
    return name, start + size if size else end


def _ebml_header(file: BinaryIO, end: int) -> tuple[bytes, int]:
    def field() -> bytes:
        first = file.read(1)
        return first + file.read(8 - first[0].bit_length())

    name, size = field(), field()
    all_ones = (1 << 7 * len(size)) - 1
    length = int.from_bytes(size) & all_ones
    # A live recording leaves the length open.
    return name, end if length == all_ones else file.tell() + length


def _start_of(file: BinaryIO, span: _Span) -> bytes:
    file.seek(span[0])
    return file.read(min(span[1] - span[0], 128))
