"""`npubench.run`, which `bench run` calls too."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from npubench.bench.environment import describe_environment
from npubench.bench.harness import Harness
from npubench.bench.output_folder import output_folder
from npubench.bench.progress import Progress, terminal_progress
from npubench.bench.settings import ALL, BackendOptions, RunSettings, merge_options, select_backends
from npubench.models.executor import default_threads
from npubench.reports.result import Result

RESULT_FILE = "result.json"


def run(
    target: str | Path | None = None,
    *,
    backend: str | Sequence[str] = ALL,
    options: BackendOptions | None = None,
    threads: int | None = None,
    time_budget: float = 0.5,
    timeout: float = 300.0,
    max_samples: int | Mapping[str, int] | None = None,
    out: str | Path | bool = False,
    save_outputs: bool = False,
    progress: bool = False,
    command: Sequence[str] | None = None,
    scheduler: str | None = None,
    restart: bool = False,
    **workload: Any,
) -> Result:
    """Run a workload on the backends, as `bench run` does.

    `options` holds backends' settings, such as `{"ascend": {"soc_version": "Ascend310P3"}}`. `out` is the
    folder to write to, or True for a new one under `bench-out/`. `command` is recorded in the result. Other
    keywords describe the workload, as the options of the same names do: `input`, `calib`, `labels`.

    Bad input raises `npubench.errors.InputError`. A backend that fails is a row of the result.
    """
    settings = RunSettings.checked(
        backends=select_backends(backend),
        threads=default_threads() if threads is None else threads,
        time_budget=time_budget,
        timeout=timeout,
        max_samples={ALL: max_samples} if isinstance(max_samples, int) else max_samples or {},
        save_outputs=save_outputs,
    )
    # Refuses a bad setting before any work starts.
    merge_options(options or {})
    created, environment = datetime.now(UTC), describe_environment()
    shown = terminal_progress() if progress else nullcontext(Progress())
    with shown as steps, Harness(settings, steps) as harness:
        steps.step("Reading the workload")
        # Imported only now, while the workers are starting too.
        from npubench.bench.workload import prepare, resolve_workload

        prepared = prepare(resolve_workload(target, **workload))
        with output_folder(out or save_outputs, prepared.name) as folder:
            summary, runs = harness.run(prepared, options or {}, folder)
            result = Result(
                created=created,
                command=list(command) if command else None,
                environment=environment,
                settings=settings.model_dump(),
                workloads=[summary],
                runs=runs,
                folder=folder,
            )
            if folder:
                result.save(folder / RESULT_FILE)
    return result
