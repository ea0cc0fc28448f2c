"""The files of an ncnn deployment."""

import shutil

from npubench.backends.base import Deployment, ExportJob, Facts
from npubench.backends.ncnn.binding import PARAM, WEIGHTS, Binding
from npubench.backends.ncnn.options import NcnnOptions
from npubench.backends.ncnn.source import REWRITTEN


def export_ncnn(job: ExportJob, options: NcnnOptions, vulkan: bool) -> Deployment:
    """The artifact's own .param and .bin, with all that a program needs to run them as they were measured."""
    artifact, binding = job.artifact, Binding.load(job.artifact.folder)
    names = {}
    for key, file, ending in (
        ("param", PARAM, "ncnn.param"),
        ("bin", WEIGHTS, "ncnn.bin"),
        ("rewritten_onnx", REWRITTEN, REWRITTEN),
    ):
        if (artifact.folder / file).exists():
            names[key] = shutil.copyfile(artifact.folder / file, job.folder / f"{job.stem}.{ending}").name
    flags = options.net_flags() | {"vulkan_compute": vulkan}
    facts: Facts = {
        **names,
        "inputs": [port.model_dump(mode="json") for port in binding.inputs],
        "outputs": [port.model_dump(mode="json") for port in binding.outputs],
        "options": {f"use_{flag}": value for flag, value in flags.items()},
    }
    # These are about the user's own pnnx run, and about this host.
    settled = ("rewritten-for-pnnx", "flag-ignored")
    return Deployment((), facts, tuple(each for each in artifact.findings if each.code not in settled))
