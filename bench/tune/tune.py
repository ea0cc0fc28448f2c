"""One run of `bench tune`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from math import isfinite
from pathlib import Path
from typing import Any

from npubench.bench.environment import describe_environment
from npubench.bench.output_folder import output_folder
from npubench.bench.progress import Progress
from npubench.bench.tune.ascend import KEEP_FILE, tune_ascend
from npubench.bench.tune.job import Job, Tuned, choose_samples
from npubench.bench.tune.noe import NOE_FILES, tune_noe
from npubench.bench.workload import prepare, resolve_workload
from npubench.bench.workload.prepared import PreparedWorkload
from npubench.errors import InputError
from npubench.findings import Finding, name_some
from npubench.models.executor import default_threads
from npubench.quant.metrics.outputs import is_score_vector
from npubench.quant.tuning.scoring import CLEARLY_WORSE, Goal, Score
from npubench.quant.tuning.trials import Budget
from npubench.quant.verdicts import BROKEN_DB
from npubench.reports.own_files import check_replaceable, own_files, remove_own
from npubench.reports.schemas import tuning as records

_TUNERS = {"noe": tune_noe, "ascend": tune_ascend}
_FILES = {"noe": NOE_FILES, "ascend": (KEEP_FILE,)}
_RECORD, _REPORT = "tune.json", "report.html"
_FAILURES = ("overflow-remains", "worse-after-tuning", "still-broken")
# Tuning scores on samples that it has set aside, and its own cfg replaces any other.
_NOT_OF_TUNING = ("evaluated-on-calibration", "synthetic-input", "tuned-without-cfg")


@dataclass(frozen=True)
class Finished:
    record: records.Tuning
    files: list[Path]
    next_step: list[str]

    @property
    def failed(self) -> bool:
        missed = self.record.goal is not None and not self.record.goal.met
        return missed or any(x.code in _FAILURES and x.severity == "error" for x in self.record.findings)


def tune(
    target: str | Path | None,
    *,
    backend: str,
    settings: Mapping[str, Any],
    goal: Goal,
    seconds: float,
    threads: int | None,
    out: str | Path | bool,
    progress: Progress,
    command: Sequence[str] | None = None,
    **keywords: Any,
) -> Finished:
    created, budget, threads = datetime.now(UTC), Budget(seconds), threads or default_threads()
    if out and out is not True:
        check_replaceable(Path(out).expanduser(), [_RECORD, _REPORT, *_FILES[backend]])
    progress.step("Reading the workload")
    described = resolve_workload(target, **keywords)
    if described.calib is None and described.input is None:
        raise InputError("Tuning fits the model to real data. Give --calib, with 32 samples or more.")
    workload = prepare(described)
    _check_outputs(workload, goal)
    samples, findings = choose_samples(workload)
    with output_folder(out, workload.name) as folder:
        assert folder
        job = Job(
            target, keywords, described, workload, samples, settings, goal, budget, threads, progress, folder
        )
        tuned = _TUNERS[backend](job)
        findings += [finding for finding in workload.findings if finding.code not in _NOT_OF_TUNING]
        record = records.Tuning(
            created=created,
            command=list(command) if command else None,
            environment=describe_environment(),
            settings={"threads": threads, "time_budget": seconds, **vars(goal), **settings},
            workload=workload.name,
            backend=backend,
            samples=next(iter(tuned.after.distances.values())).samples,
            scored_on=tuned.scored_on,
            outputs=[
                records.TunedOutput(
                    name=name, before=_figures(tuned.before, name), after=_figures(tuned.after, name)
                )
                for name in tuned.after.distances
            ],
            steps=tuned.steps,
            raised=tuned.raised,
            goal=records.Goal(description=str(goal), met=goal.excess(tuned.after) <= 1) if goal else None,
            names=tuned.names,
            findings=[
                *findings,
                *(_in_users_names(each, tuned) for each in tuned.findings),
                *_caveats(tuned, budget),
                *_still_broken(tuned, goal, backend),
            ],
        )
        with own_files(folder, _RECORD) as scratch:
            files = [folder / path.name for path in tuned.write(scratch)]
            record.save(scratch / _RECORD)
        # An earlier tuning may have written other kinds, such as an npz where this one has an npy.
        earlier = {path for name in _FILES[backend] for path in folder.glob(name)} - set(files)
        remove_own(folder, [path for path in earlier if path.name not in workload.calibration.origin])
        page = records.write_tuning_report(record, folder / _REPORT)
    return Finished(record, [*files, folder / _RECORD, page], tuned.next_step)


def _check_outputs(workload: PreparedWorkload, goal: Goal) -> None:
    graph = workload.model.graph
    if dynamic := [name for name in graph.outputs if name not in graph.specs]:
        raise InputError(f"The shape of {name_some(dynamic)} depends on the data. End the model before it.")
    specs = [graph.specs[name] for name in graph.outputs]
    if goal.min_agreement is not None and not any(x.is_float and is_score_vector(x.shape) for x in specs):
        raise InputError(
            "--min-agreement needs an output of class scores, and this model has none. Use --min-cosine or "
            "--max-mse."
        )


def _figures(score: Score, name: str) -> records.Figures:
    own = score.distances[name]
    return records.Figures(
        cosine=own.cosine, mse=own.mse, sqnr_db=own.sqnr_db, top1_agreement=score.agreements.get(name)
    )


def _in_users_names(finding: Finding, tuned: Tuned) -> Finding:
    return replace(finding, layers=tuple(dict.fromkeys(tuned.names.get(x, x) for x in finding.layers)))


def _still_broken(tuned: Tuned, goal: Goal, backend: str) -> Iterator[Finding]:
    distances = tuned.after.distances
    if spoilt := [name for name, own in distances.items() if not isfinite(own.mse)]:
        message = (
            f"{name_some(spoilt)} has NaN or infinity on {tuned.scored_on}. `bench analyze` finds where."
        )
        yield Finding("still-broken", message, "error")
    if (broken := [name for name, own in distances.items() if own.sqnr_db < BROKEN_DB]) and not goal:
        advice = {
            "noe": "Give a goal such as --min-cosine 0.99, to raise the layers that need more than int8.",
            "ascend": "`bench analyze` finds the cause.",
        }
        yield Finding(
            "still-broken", f"{name_some(broken)} is still under {BROKEN_DB:g} dB. {advice[backend]}"
        )


def _caveats(tuned: Tuned, budget: Budget) -> Iterator[Finding]:
    if budget.ran_out:
        yield Finding(
            "out-of-time",
            f"{budget.seconds:g} s was too little for every step. A larger --time-budget may gain more.",
        )
    if worse := tuned.after.worse_than(tuned.before):
        # One output may pay for the others' gain.
        is_loss = tuned.after.relative_to(tuned.before) > CLEARLY_WORSE
        advice = "Do not use these files. Calibrate" if is_loss else "Calibrate"
        yield Finding(
            "worse-after-tuning",
            f"The error of {name_some(worse)} rose on {tuned.scored_on}. {advice} on more such samples.",
            "error" if is_loss else "warning",
        )
