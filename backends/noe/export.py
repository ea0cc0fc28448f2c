"""The files that cixbuild takes, and its command."""

from npubench.backends.base import Deployment, ExportJob, Facts
from npubench.backends.noe.options import BaseNoeOptions
from npubench.errors import InputError
from npubench.models.handover import write_onnx
from npubench.quant.targets.noe.cfg import read_cfg
from npubench.quant.targets.noe.cfg_writer import write_cfg


def export_noe(job: ExportJob, options: BaseNoeOptions) -> Deployment:
    """The model, settings and calibration samples that were measured."""
    if options.ranges:
        raise InputError("cixbuild calibrates by itself and takes no saved ranges. Leave out `ranges`.")
    graph = job.model.graph
    model, cfg = job.folder / f"{job.stem}_noe.onnx", job.folder / f"{job.stem}_noe.cfg"
    write_onnx(graph, model)
    samples = [sample.feeds for sample in job.calibration]
    write_cfg(cfg, model, graph, options.settings(), samples, read_cfg(options.cfg) if options.cfg else None)
    facts: Facts = {"model": model.name, "cfg": cfg.name, "calibration_samples": len(samples)}
    return Deployment(("cixbuild", cfg.name), facts, job.artifact.findings)
