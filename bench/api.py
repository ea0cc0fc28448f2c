"""`npubench.run`, which `bench run` calls too."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from npubench.bench.environment import describe_environment
from npubench.bench.harness.harness import Harness
from npubench.bench.output_folder import output_folder
from npubench.bench.private_paths import hide_paths
from npubench.bench.progress import Progress, shown_progress
from npubench.bench.run_files import REPORT_FILE, RESULT_FILE, remove_earlier_run, run_files
from npubench.bench.settings import (
    ALL,
    BackendOptions,
    RunSettings,
    merge_options,
    select_backends,
    split_names,
)
from npubench.bench.suites.matrix import Suite, read_suite, variants
from npubench.bench.workload.schema import Workload
from npubench.bench.workload.target import resolve_entry, resolve_workload
from npubench.reports.own_files import check_replaceable, own_files
from npubench.reports.result import Result
from npubench.storage import writing_temporary_files


@writing_temporary_files()
def run(
    target: str | Path | None = None,
    *,
    backend: str | Sequence[str] = ALL,
    options: BackendOptions | None = None,
    threads: int | None = None,
    time_budget: float | None = None,
    timeout: float | None = None,
    max_samples: int | Mapping[str, int] | None = None,
    out: str | Path | bool = False,
    save_outputs: bool = False,
    progress: bool = False,
    command: Sequence[str] | None = None,
    scheduler: str | None = None,
    restart: bool = False,
    **workload: Any,
) -> Result:
    """Run a workload or a suite on the backends, as `bench run` does.

    `options` holds backends' settings, such as `{"ascend": {"soc_version": "Ascend310P3"}}`. `out` is the
    folder to write to, or True for a new one under `bench-out/`. `command` is recorded in the result. Other
    keywords describe the workload, as the options of the same names do: `input`, `calib`, `labels`.

    Bad input raises `npubench.errors.InputError`. A backend that fails is a row of the result.
    """
    stated = {
        # For a suite, "all" is all of its own.
        "backends": None if split_names(backend) == [ALL] else select_backends(backend),
        "threads": threads,
        "time_budget": time_budget,
        "timeout": timeout,
        "max_samples": max_samples or None,
        "save_outputs": save_outputs,
    }
    given = {key: value for key, value in stated.items() if value is not None}
    settings = RunSettings.checked(**{"backends": select_backends(ALL)} | given)
    # Refuses a bad setting before any work starts.
    merge_options(options or {})
    if out and out is not True:
        check_replaceable(Path(out).expanduser(), run_files(settings))
    request = _Request(
        target, workload, options or {}, out or save_outputs, list(command) if command else None
    )
    suite = read_suite(target)
    with shown_progress(progress) as steps:
        if suite or scheduler is not None:
            return _run_suite(request, suite, given, scheduler, restart, steps)
        return _run_workload(request, settings, steps)


@dataclass(frozen=True)
class _Request:
    target: str | Path | None
    overrides: dict[str, Any]
    options: BackendOptions
    out: str | Path | bool
    command: list[str] | None


def _run_workload(request: _Request, settings: RunSettings, steps: Progress) -> Result:
    created, environment = datetime.now(UTC), describe_environment()
    with Harness(settings, steps) as harness:
        steps.step("Reading the workload")
        # Imported only now, while the workers are starting too.
        from npubench.bench.workload import prepare

        described = resolve_workload(request.target, **request.overrides)
        prepared = prepare(described)
        with output_folder(request.out, prepared.name) as folder:
            with own_files(folder, RESULT_FILE, lazily=True) if folder else nullcontext() as scratch:
                summary, runs = harness.run(prepared, request.options, scratch)
            result = Result(
                created=created,
                environment=environment,
                settings=settings.model_dump(),
                workloads=[summary],
                runs=runs,
                folder=folder,
            )
            return _publish(result, request, [described])


def _run_suite(
    request: _Request,
    suite: Suite | None,
    given: dict[str, Any],
    scheduler: str | None,
    restart: bool,
    steps: Progress,
) -> Result:
    """Without `suite`, the TARGET is the one cell."""
    from npubench.bench.suites.journal import open_journal
    from npubench.bench.suites.runner import run_cells

    path = Path(request.target or "default").expanduser()
    matrix = variants(suite or Suite(workloads=[str(path)]), path, given, request.options)
    if suite:
        workloads = [resolve_entry(entry, path, **request.overrides) for entry in suite.workloads]
    else:
        workloads = [resolve_workload(request.target, **request.overrides)]
    with open_journal(request.out, path) as journal:
        result = _publish(
            run_cells(workloads, matrix, journal, scheduler, restart, steps), request, workloads
        )
        journal.clear()
    return result


def _publish(result: Result, request: _Request, workloads: Sequence[Workload]) -> Result:
    result.command = request.command
    inputs = [path for workload in workloads for path in _paths_in(workload.model_dump())]
    hide_paths(result.runs, [path.parent for path in inputs])
    if result.folder:
        from npubench.reports.html import write_report

        result.save(result.folder / RESULT_FILE)
        remove_earlier_run(result.folder, result, inputs)
        write_report(result, result.folder / REPORT_FILE)
    return result


def _paths_in(value: object) -> Iterator[Path]:
    if isinstance(value, Path):
        yield value
    elif isinstance(value, dict):
        for each in value.values():
            yield from _paths_in(each)
