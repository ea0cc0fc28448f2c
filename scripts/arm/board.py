"""Handing models to the board that make_board.sh makes."""

import json
import os
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from npubench.backends.ncnn.binding import PARAM, WEIGHTS
from npubench.models.graph import Tensors


@dataclass(frozen=True)
class Job:
    """The model in `folder` on some samples. Blobs have the batch first. `options` are ncnn's own fields."""

    folder: Path
    samples: Sequence[Tensors]
    outputs: Sequence[str]
    options: Mapping[str, bool | int] = field(default_factory=dict)


def run_on_board(board: Path, jobs: Sequence[Job], cpu: str = "cortex-a76") -> list[Tensors]:
    """Each job's outputs, with the samples along a new first axis."""
    with TemporaryDirectory() as scratch:
        folders = [Path(scratch, str(index)) for index in range(len(jobs))]
        for job, folder in zip(jobs, folders, strict=True):
            folder.mkdir()
            files = {"param": str(job.folder / PARAM), "bin": str(job.folder / WEIGHTS)}
            (folder / "job.json").write_text(
                json.dumps(files | {"outputs": job.outputs, "options": job.options})
            )
            np.savez(
                folder / "feeds.npz",
                **{blob: [each[blob] for each in job.samples] for blob in job.samples[0]},
            )
        program = Path(__file__).with_name("on_board.py")
        subprocess.run([board / "python", program, *folders], check=True, env=os.environ | {"QEMU_CPU": cpu})
        return [dict(np.load(folder / "outputs.npz")) for folder in folders]
