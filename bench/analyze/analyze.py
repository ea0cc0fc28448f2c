"""`bench analyze`: from a TARGET to its layers, worst first."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from npubench.bench.analyze.backend import one_backend
from npubench.bench.analyze.layer_comparison import LayerComparison, with_taps
from npubench.bench.analyze.records import layer_records
from npubench.bench.analyze.remedies import RemedySearch
from npubench.bench.analyze.sweeping import sweep_settings
from npubench.bench.analyze.tapped_runners import NoeView, TappedRunner, open_view
from npubench.bench.environment import describe_environment
from npubench.bench.harness.rows import describe_workload
from npubench.bench.output_folder import output_folder
from npubench.bench.progress import Progress, shown_progress
from npubench.bench.settings import BackendOptions, merge_options
from npubench.bench.workload import prepare, resolve_workload
from npubench.bench.workload.prepared import PreparedWorkload
from npubench.files import shown
from npubench.findings import Finding, name_some
from npubench.models.executor import Executor, default_threads
from npubench.quant.analysis.causes import explain_worst
from npubench.quant.analysis.divergence import explain_divergence, first_divergence
from npubench.quant.analysis.layers import LayerFigures, by_added_error, by_effect
from npubench.quant.analysis.local_errors import measure_local_errors
from npubench.quant.analysis.sensitivity import affordable_probes, measure_sensitivity
from npubench.quant.verdicts import verdict
from npubench.reports.html import write_analysis_report
from npubench.reports.schemas.analysis import Analysis, Remedy

ANALYSIS_FILE, REPORT_FILE = "analysis.json", "report.html"
_PROBES = 8


def analyze(
    target: str | Path | None = None,
    *,
    backend: str = "noe",
    options: BackendOptions | None = None,
    effects: bool = True,
    sweep: bool = True,
    probes: int | None = None,
    max_samples: int | None = None,
    threads: int | None = None,
    timeout: float = 300.0,
    out: str | Path | bool = False,
    progress: bool = False,
    command: Sequence[str] | None = None,
    **keywords: Any,
) -> tuple[Analysis, Path | None]:
    """The analysis, and the folder that it was written to. The arguments are those of `npubench.run`."""
    backend, threads, created = one_backend(backend), threads or default_threads(), datetime.now(UTC)
    merge_options(options or {})
    with shown_progress(progress) as steps:
        steps.step("Reading the workload")
        workload = prepare(resolve_workload(target, **keywords))
        settings = merge_options(workload.options, options or {}).get(backend, {})
        samples = min(len(workload.evaluation), max_samples or len(workload.evaluation))
        with output_folder(out, workload.name) as folder:
            steps.step(f"Building for {backend}")
            with open_view(backend, workload, settings, threads, timeout, sweep) as view:
                survey = LayerComparison(workload, view, samples, probes or _PROBES)
                survey.run(threads, steps)
                ranked, effect_samples = _rank(workload, view, survey, effects, bool(probes), threads, steps)
                observed = survey.observed_findings()
                decisive = [*observed, *(found for found in view.findings if found.severity == "error")]
                judged = verdict((meter.total.sqnr_db for meter in survey.card.judged()), decisive)
                trials, remedies, fix = [], list[Remedy](), None
                if sweep and isinstance(view, NoeView) and view.statistics:
                    trials = sweep_settings(workload, view, samples, threads, steps)
                if sweep and judged != "match" and view.target and view.artifact:
                    ladders = list(view.target.remedies([layer for layer, _ in ranked]))
                    tried = RemedySearch(backend, settings, view.artifact, workload, threads)
                    remedies, fix = tried.find_remedies(ladders, samples, steps)

            summary = describe_workload(workload, view.calibrates)
            analysis = Analysis(
                created=created,
                command=list(command) if command else None,
                environment=describe_environment(),
                workload=summary,
                backend=backend,
                kind=view.kind,
                options=view.options,
                samples=samples,
                probes=list(survey.probes),
                verdict=judged,
                outputs=survey.card.outputs(),
                ranked_by="accumulated" if view.target is None else "effect" if effects else "own",
                layers=layer_records(ranked, effect_samples),
                first_divergence=first_divergence(survey.layers, view.diverged_db, workload.state),
                sweep=trials,
                remedies=remedies,
                fix=fix,
                findings=[
                    *summary.findings,
                    *view.findings,
                    *observed,
                    *survey.context_findings(),
                    *_notes(workload, view, sweep),
                ],
            )
            if folder:
                analysis.save(folder / ANALYSIS_FILE)
                write_analysis_report(analysis, folder / REPORT_FILE)
    return analysis, folder


def _rank(
    workload: PreparedWorkload,
    view: TappedRunner,
    survey: LayerComparison,
    effects: bool,
    every_probe: bool,
    threads: int,
    progress: Progress,
) -> tuple[list[tuple[LayerFigures, float]], int]:
    """The layers with their blame, worst first, and the number of samples behind their effects."""
    probes = list(survey.probes.values())
    if view.target is None:
        floats = Executor(with_taps(view), threads)
        for probe in probes:
            clean = probe.feeds | floats.run(probe.feeds)
            for layer in survey.layers:
                layer.profile.add(clean[layer.site.tensor])
        ranked = by_added_error(survey.layers)
        explain_divergence(ranked, view.diverged_db)
        return ranked, 0
    layers, samples, states = survey.layers, survey.card.samples, workload.state.values()
    used = probes[: None if every_probe else affordable_probes(view.target)] if effects else []
    alone = measure_local_errors(view.target, layers, probes, samples, len(used), threads, progress.step)
    if effects:
        measure_sensitivity(view.target, layers, used, alone, samples, states, threads, progress.step)
    ranked = by_effect(layers)
    explain_worst(view.target, ranked, survey.card.overflows(), view.decodes)
    return ranked, len(used)


def _notes(workload: PreparedWorkload, view: TappedRunner, sweep: bool) -> Iterator[Finding]:
    if workload.reference.digest != workload.model.digest:
        yield Finding(
            "layers-against-model",
            f"The outputs are scored against {shown(workload.reference.path)}, but the layers against this "
            "model in float.",
            "note",
        )
    if sweep and isinstance(view, NoeView) and not view.statistics:
        yield Finding("no-sweep", "Saved ranges hold no statistics, so no other settings were tried.", "note")
    skipped = [
        node.name
        for site in (view.target.sites if view.target else ())
        for node in site.nodes
        if not site.tensor and any(name not in view.graph.specs for name in node.outputs if name)
    ]
    if skipped:
        yield Finding(
            "unmeasured-layers",
            f"The shapes from {name_some(skipped)} on depend on the data, so those layers are not listed.",
            "note",
            tuple(skipped),
        )
