"""Opening and checking every workload of a suite before any of it runs."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from npubench.backends.registry import build_files, parse_options
from npubench.bench.environment import describe_environment
from npubench.bench.harness.cache import cache_key
from npubench.bench.harness.rows import describe_workload
from npubench.bench.progress import Progress
from npubench.bench.settings import BackendOptions, merge_options
from npubench.bench.suites.cell import Cell, CellJob
from npubench.bench.suites.matrix import SuiteVariant
from npubench.bench.suites.parcel import pack
from npubench.bench.workload import prepare
from npubench.bench.workload.schema import Workload
from npubench.errors import InputError, UnavailableError
from npubench.files import digest_file
from npubench.models.data.image_labels import ImageLabels


def plan_cells(
    workloads: Iterable[Workload], variants: Sequence[SuiteVariant], scratch: Path, progress: Progress
) -> Iterator[Cell]:
    """The cell of each workload under each variant.

    Prepared workloads wait in `scratch`, so that only one is in memory.
    """
    versions = describe_environment()["versions"]
    names: list[str] = []
    for workload in workloads:
        progress.step(f"Reading {workload.name or workload.model.name}")
        prepared = prepare(workload)
        if prepared.name in names:
            raise InputError(f"Two workloads of the suite are called {prepared.name!r}. Give one a `name`.")
        names.append(prepared.name)
        summary, uncalibrated = (describe_workload(prepared, calibrated) for calibrated in (True, False))
        parcel = scratch / f"{len(names)}.workload"
        # Image labels live in a scratch file, which does not pickle.
        given = prepared.labels
        labels = _save(given, parcel.with_suffix(".npy")) if isinstance(given, ImageLabels) else None
        files = pack(replace(prepared, labels=None if labels else given, options={}), parcel)
        contents = summary.model_dump(mode="json"), repr(prepared.task)
        for index, variant in enumerate(variants, 1):
            settled, option_files = _settle(variant, prepared.options)
            job = parcel.with_suffix(f".{index}.job")
            words = re.sub(
                r"[^\w.=-]+", "_", " ".join(filter(None, (prepared.name, variant.label))), flags=re.A
            )
            folder = Path("cells", f"{len(names)}.{index}-{words[:80]}")
            yield Cell(
                workload=summary,
                uncalibrated=uncalibrated,
                variant=settled,
                folder=folder,
                key=cache_key(
                    versions, contents, repr(settled), list(map(digest_file, option_files)), str(folder)
                ),
                job=job,
                files=frozenset(files | pack(CellJob(parcel, labels, settled, option_files), job)),
                stand_ins=dict(_stand_ins(settled, job)),
            )


def _stand_ins(variant: SuiteVariant, job: Path) -> Iterator[tuple[Path, Path]]:
    """Each build file that would not work on another machine as it is, with a copy that does."""
    for path, reader in build_files(variant.options).items():
        if contents := reader.portable_copy(path):
            copy = job.with_suffix(f".job{path.suffix}.copy")
            copy.write_bytes(contents)
            yield path, copy


def _save(labels: ImageLabels, path: Path) -> Path:
    first = np.asarray(labels[0])
    header = {"descr": first.dtype.str, "fortran_order": False, "shape": (len(labels), *first.shape)}
    # Writing through a memory map would die of SIGBUS on a full disk.
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for index in range(len(labels)):
            file.write(np.asarray(labels[index], first.dtype).tobytes())
    return path


def _settle(variant: SuiteVariant, own: BackendOptions) -> tuple[SuiteVariant, list[Path]]:
    """The variant over the workload's `own` options, with each file as a `Path`, and the files they read."""
    merged = merge_options(own, variant.options)
    options = {backend: merged.get(backend, {}) for backend in variant.settings["backends"]}
    files: list[Path] = []
    for backend, values in options.items():
        # That backend's row will say what is missing.
        with suppress(UnavailableError):
            parsed = parse_options(backend, values) if values else None
            if parsed:
                values |= {key: value.absolute() for key, value in parsed if isinstance(value, Path)}
                files += parsed.files()
    return replace(variant, options=options), files
