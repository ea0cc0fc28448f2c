"""Quantizing a workload's model for the Cix NPU, and writing what that gives."""

import json
import re
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from npubench.backends.noe.cix import CIX, write_cix
from npubench.backends.noe.options import BaseNoeOptions
from npubench.backends.registry import parse_options
from npubench.bench.output_folder import output_folder
from npubench.bench.workload import prepare, resolve_workload
from npubench.bench.workload.prepared import PreparedWorkload
from npubench.findings import Finding
from npubench.models.executor import Executor, default_threads
from npubench.models.graph import Tensors
from npubench.quant.core.program import Program, QuantizedPort, Simulator
from npubench.quant.core.qdq import qdq_model
from npubench.quant.core.quant_json import describe_plan
from npubench.quant.metrics.outputs import Distance, distance, finite_or_none
from npubench.quant.targets.noe.cfg import read_cfg
from npubench.quant.targets.noe.compiler import build_program, calibrate
from npubench.quant.targets.noe.findings import plan_findings
from npubench.quant.targets.noe.plan import QuantPlan
from npubench.reports.own_files import QDQ_PRODUCER, check_replaceable, own_files

_RECORD = "quant.json"
_Score = Callable[[Program], dict[str, Distance]]


@dataclass(frozen=True)
class Quantized:
    """`accuracy` has each input's and output's distance from float, on the samples that `scored_on` names."""

    inputs: tuple[QuantizedPort, ...]
    outputs: tuple[QuantizedPort, ...]
    accuracy: dict[str, Distance]
    scored_on: str
    findings: list[Finding]
    files: list[Path]


def noe_options(workload: PreparedWorkload, settings: Mapping[str, Any]) -> BaseNoeOptions:
    options = parse_options("noe", workload.options.get("noe", {}) | dict(settings))
    assert isinstance(options, BaseNoeOptions)
    return options


def quantize(
    target: str | Path | None,
    *,
    settings: Mapping[str, Any],
    threads: int | None,
    out: str | Path | bool,
    **keywords: Any,
) -> Quantized:
    described = resolve_workload(target, **keywords)
    # A sequence's own inputs hold no state; `bench run` scores those with feedback.
    whole = described.input is not None and not described.state
    if whole and "ranges" in settings:
        # Nothing reads the calibration file, so it need not have come along with the cfg.
        described = described.model_copy(update={"calib": None})
    workload, threads = prepare(described), threads or default_threads()
    options = noe_options(workload, settings)
    with output_folder(out, workload.name) as folder:
        assert folder
        cix = folder / _cix_name(workload, options)
        files = [cix, cix.with_suffix(".qdq.onnx"), folder / _RECORD]
        CIX.check_replaceable(cix)
        check_replaceable(folder, [_RECORD, files[1].name])

        with ThreadPoolExecutor(1) as beside:
            score = (_on_evaluation if whole else _on_first_sample)(workload, threads, beside)
            graph = workload.model.graph
            plan = calibrate(graph, options.settings(), workload.calibration, threads, options.ranges)
            program = build_program(plan)
            # Python builds the QDQ model while ONNX Runtime scores.
            qdq = beside.submit(_qdq_file, plan)
            accuracy = score(program)
        scored_on = workload.evaluation.origin if whole else "the first calibration sample"
        # Saved ranges leave the calibration data unread.
        caveats = [
            finding for finding in workload.findings if not (options.ranges and "calibration" in finding.code)
        ]
        findings = [*caveats, *options.findings(), *plan_findings(plan)]

        record: dict[str, Any] = describe_plan(plan) | {
            "scored_on": scored_on,
            "findings": list(map(asdict, findings)),
        }
        for name, measured in accuracy.items():
            record["tensors"].get(name, {}).update(
                cosine=finite_or_none(measured.cosine), mse=finite_or_none(measured.mse)
            )
        with own_files(folder, _RECORD) as scratch:
            write_cix(scratch / cix.name, program)
            (scratch / files[1].name).write_bytes(qdq.result())
            (scratch / _RECORD).write_text(json.dumps(record, indent=1), encoding="utf-8")
    return Quantized(program.inputs, program.outputs, accuracy, scored_on, findings, files)


def _qdq_file(plan: QuantPlan) -> bytes:
    model = qdq_model(plan)
    model.producer_name = QDQ_PRODUCER
    content: bytes = model.SerializeToString()
    return content


def _cix_name(workload: PreparedWorkload, options: BaseNoeOptions) -> str:
    stated = Path(read_cfg(options.cfg).builder.get("outputs", "")).name if options.cfg else ""
    return re.sub(r"[^\w.-]+", "_", stated.removesuffix(".cix") or workload.name)[:100] + ".cix"


def _on_first_sample(workload: PreparedWorkload, threads: int, beside: ThreadPoolExecutor) -> _Score:
    """The float model runs at once, while setting up the calibration takes just one core."""
    feeds = next(iter(workload.calibration)).feeds
    wanted = beside.submit(
        lambda: Executor(workload.reference.graph, 1, optimise=False, pooled=False).run(feeds)
    )
    return lambda program: _distances(feeds | wanted.result(), _on_chip(Simulator(program, threads), feeds))


def _on_evaluation(workload: PreparedWorkload, threads: int, beside: ThreadPoolExecutor) -> _Score:
    """Many small layers take one core, so the float model goes beside the program."""

    def score(program: Program) -> dict[str, Distance]:
        simulator = Simulator(program, threads - threads // 2)
        reference = Executor(workload.reference.graph, max(1, threads // 2))
        totals: dict[str, Distance] = {}
        for sample in workload.evaluation:
            found = beside.submit(_on_chip, simulator, sample.feeds)
            for name, own in _distances(sample.feeds | reference.run(sample.feeds), found.result()).items():
                totals[name] = totals.get(name, Distance()) + own
        return totals

    return score


def _distances(wanted: Tensors, found: Tensors) -> dict[str, Distance]:
    return {name: distance(wanted[name], values) for name, values in found.items()}


def _on_chip(simulator: Simulator, feeds: Tensors) -> Tensors:
    """The inputs as they are stored, and the outputs."""
    stored = {port.name: port.decode(port.encode(feeds[port.name])) for port in simulator.inputs}
    return stored | simulator.run(feeds)
