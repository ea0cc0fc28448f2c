"""What `bench run` keeps in its folder, and the removal of an earlier run's files."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from npubench.bench.settings import RunSettings
from npubench.reports.own_files import mark_of, remove_own
from npubench.reports.result import Result

RESULT_FILE, REPORT_FILE = Result.FILE, "report.html"
_OTHER_REPORTS = ("report.md", "junit.xml", "result.csv")


def run_files(settings: RunSettings) -> list[str]:
    """The files that a run may write, with its record first."""
    images = [f"pictures/{name}.png" for name in (*settings.backends, "reference")]
    outputs = [f"outputs/{name}.npz" for name in settings.backends if settings.save_outputs]
    return [RESULT_FILE, REPORT_FILE, *images, *outputs]


def remove_earlier_run(folder: Path, result: Result, inputs: Iterable[Path]) -> None:
    """Remove an earlier run's files, which would pass for `result`'s. The new run's `inputs` stay."""
    for report in filter(mark_of, map(folder.joinpath, _OTHER_REPORTS)):
        report.unlink(missing_ok=True)
    current = [folder / name for run in result.runs for name in run.files.values()]
    spared = {path.resolve() for path in (*current, *inputs)}
    for place in (folder, *folder.glob("cells/*")):
        files = (*place.glob("pictures/*"), *place.glob("outputs/*"))
        remove_own(place, [x for x in files if spared.isdisjoint((x.resolve(), x.parent.resolve()))])
    for emptied in (*folder.glob("cells/*"), folder / "cells"):
        with suppress(OSError):
            emptied.rmdir()
