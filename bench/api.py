"""`npubench.run`, which `bench run` calls too."""

import errno
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import Any

from npubench.bench.environment import describe_environment
from npubench.bench.harness import Harness
from npubench.bench.progress import Progress, terminal_progress
from npubench.bench.settings import ALL, BackendOptions, RunSettings, merge_options, select_backends
from npubench.errors import InputError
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
        with _output_folder(out or save_outputs, prepared.name) as folder:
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


@contextmanager
def _output_folder(out: str | Path | bool, name: str) -> Iterator[Path | None]:
    """Made and tried before the work starts, and taken away again if the work leaves nothing in it."""
    if out is False:
        yield None
        return
    folder = Path("bench-out") if out is True else Path(out).expanduser()
    made = out is True or not folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        if out is True:
            folder = _new_folder(folder, name)
    except OSError as error:
        raise InputError(
            f"Cannot write to {folder} ({error.strerror}). Give --out another folder."
        ) from error
    try:
        yield folder
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise InputError(f"The disk of {folder} is full. Make room, or give --out another folder.") from error
    finally:
        if made:
            with suppress(OSError):
                folder.rmdir()


def _new_folder(parent: Path, name: str) -> Path:
    stem = f"{datetime.now():%Y%m%d-%H%M%S}-" + re.sub(r"[^\w.-]+", "_", name)[:40]
    for attempt in count(1):
        folder = parent / (stem if attempt == 1 else f"{stem}-{attempt}")
        with suppress(FileExistsError):
            folder.mkdir()
            break
    return folder
