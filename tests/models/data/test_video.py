import struct

import cv2
import numpy as np
import pytest

from npubench.models.data.video import is_mirrored, read_frames

CORNERS = np.uint8([[0, 80], [160, 240]])


def write_video(path):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), 25, (32, 16))
    writer.write(np.dstack([CORNERS.repeat(8, 0).repeat(16, 1)] * 3))
    writer.release()
    return path


# A stored point (x, y) is shown at (ax + cy, bx + dy).
@pytest.mark.parametrize(
    ("matrix", "shown"),
    [
        ((1, 0, 0, 1), CORNERS),
        ((0, 1, -1, 0), np.rot90(CORNERS, -1)),
        ((-1, 0, 0, -1), np.rot90(CORNERS, 2)),
        ((0, -1, 1, 0), np.rot90(CORNERS)),
        ((-1, 0, 0, 1), CORNERS[:, ::-1]),
        ((1, 0, 0, -1), CORNERS[::-1]),
        ((0, 1, 1, 0), CORNERS.T),
        ((0, -1, -1, 0), CORNERS[::-1, ::-1].T),
    ],
)
@pytest.mark.parametrize(("box", "offset"), [(b"tkhd", 44), (b"mvhd", 40)])
def test_frames_are_turned_and_mirrored_as_the_display_matrix_says(tmp_path, matrix, shown, box, offset):
    path = write_video(tmp_path / "clip.mp4")
    content, (a, b, c, d) = bytearray(path.read_bytes()), (each << 16 for each in matrix)
    struct.pack_into(">5i", content, content.rindex(box) + offset, a, b, 0, c, d)
    path.write_bytes(content)
    (frame,) = read_frames(path)
    assert frame.shape[:2] == ((16, 32) if a else (32, 16))
    np.testing.assert_allclose(frame[np.ix_([2, -3], [2, -3], [0])][..., 0], shown, atol=10)


@pytest.mark.parametrize("yaw", [0, 180, -180])
def test_matroska_mirrors_by_its_projection(tmp_path, yaw):
    content = struct.pack(">d", yaw)
    for name in ("7673", "7670", "e0", "ae", "1654ae6b"):
        content = bytes.fromhex(name) + bytes([0x80 + len(content)]) + content
    (tmp_path / "clip.mkv").write_bytes(bytes.fromhex("1a45dfa3 80 18538067 ff ec8100") + content)
    assert is_mirrored(tmp_path / "clip.mkv") == bool(yaw)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".avi"])
def test_a_container_cut_short_anywhere_is_not_mirrored(tmp_path, suffix):
    path = write_video(tmp_path / f"clip{suffix}")
    content = path.read_bytes()
    for size in range(0, len(content), 13):
        path.write_bytes(content[:size])
        assert not is_mirrored(path)
