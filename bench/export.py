"""`npubench.export`, which `bench export` calls too."""

import json
import re
import shutil
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from npubench.backends.base import Deployment, ExportJob
from npubench.bench.analyze.backend import one_backend
from npubench.bench.harness.cache import ArtifactCache
from npubench.bench.harness.lane import Lane
from npubench.bench.output_folder import output_folder
from npubench.bench.progress import shown_progress
from npubench.bench.settings import BackendOptions, RunSettings, merge_options
from npubench.bench.workers.host import Host
from npubench.bench.workload import prepare, resolve_workload
from npubench.findings import Finding
from npubench.reports.own_files import own_files
from npubench.storage import scratch_folder

EXPORT_FILE = "export.json"
_SCHEMA_VERSION = 1


@dataclass(frozen=True)
class Exported:
    """`command` is the vendor's next step, to be run in `folder`; it is empty where there is none."""

    folder: Path
    files: list[Path]
    command: tuple[str, ...]
    findings: list[Finding]


def export(
    target: str | Path | None = None,
    *,
    backend: str,
    options: BackendOptions | None = None,
    threads: int | None = None,
    timeout: float | None = None,
    out: str | Path | bool = True,
    progress: bool = False,
    **keywords: Any,
) -> Exported:
    """Write the files that deploy what `run` measures on one backend, as `bench export` does.

    `out` is the folder, by default a new one under `bench-out/`. The other keywords are those of `run`.
    A model that the backend cannot take raises `npubench.errors.UnsupportedError`.
    """
    backend = one_backend("ncnn-arm" if backend == "ncnn" else backend)
    settings = RunSettings.checked(backends=[backend], threads=threads, timeout=timeout)
    with shown_progress(progress) as steps:
        steps.step("Reading the workload")
        workload = prepare(resolve_workload(target, **keywords))
        own_options = merge_options(workload.options, options or {}).get(backend, {})
        with (
            output_folder(out or True, workload.name) as folder,
            ArtifactCache() as cache,
            closing(Lane.of(backend, settings)) as lane,
        ):
            steps.step(f"Compiling for {backend}")
            lane.probe(own_options)
            lane.compile(workload.model, workload.calibration, cache)
            assert folder
            assert lane.compiled
            assert lane.description
            steps.step("Writing the files")
            stem = re.sub(r"[^\w.-]+", "_", workload.name).lstrip(".-")[:100] or "model"
            with scratch_folder() as written:
                job = ExportJob(workload.model, workload.calibration, lane.compiled.artifact, written, stem)
                deployment = lane.worker.call(_export, job)
                # Only a calibration carries the data into the files.
                caveats = workload.findings if lane.description.calibrates else workload.model.findings
                findings = [*caveats, *deployment.findings]
                names = sorted(
                    str(path.relative_to(written)) for path in written.rglob("*") if path.is_file()
                )
                record = {
                    "schema_version": _SCHEMA_VERSION,
                    "workload": workload.name,
                    "backend": backend,
                    "files": names,
                    "command": deployment.command,
                    **deployment.facts,
                    "state": workload.state,
                    "findings": list(map(asdict, findings)),
                }
                with own_files(folder) as scratch:
                    shutil.copytree(written, scratch, dirs_exist_ok=True)
                    (scratch / EXPORT_FILE).write_text(json.dumps(record, indent=1), encoding="utf-8")
    return Exported(folder, [folder / name for name in (*names, EXPORT_FILE)], deployment.command, findings)


def _export(host: Host, job: ExportJob) -> Deployment:
    return host.backend.export(job)
