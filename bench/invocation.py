"""The opening that all commands share: settings, progress, the workload and the output folder."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

from pydantic import JsonValue

from npubench.bench import workload as workloads
from npubench.bench.environment import describe_environment
from npubench.bench.output_folder import output_folder
from npubench.bench.progress import Progress, shown_progress
from npubench.bench.settings import BackendOptions, RunSettings, merge_options
from npubench.reports.own_files import check_replaceable
from npubench.storage import writing_temporary_files

if TYPE_CHECKING:
    from npubench.bench.workload.prepared import PreparedWorkload
    from npubench.bench.workload.schema import Workload


class Stamp(TypedDict):
    """The fields of a `StampedDocument`."""

    created: datetime
    command: list[str] | None
    environment: dict[str, JsonValue]
    folder: Path | None


@dataclass
class Invocation:
    """One call of a command's function. What it opens, or is put in `resources`, closes when it ends."""

    settings: RunSettings
    options: BackendOptions
    progress: Progress
    resources: ExitStack
    out: str | Path | bool
    command: list[str] | None
    folder: Path | None = None
    created: datetime = field(default_factory=lambda: datetime.now(UTC))
    environment: dict[str, JsonValue] = field(default_factory=describe_environment)

    def check_files(self, files: Sequence[str]) -> None:
        """Refuse an `out` that holds a user's file under these patterns. The first is the record."""
        if self.out and self.out is not True:
            check_replaceable(Path(self.out).expanduser(), files)

    def prepare(self, described: "Workload") -> "PreparedWorkload":
        """Load the workload, and open the output folder under its name."""
        self.progress.step("Reading the workload")
        workload = workloads.prepare(described)
        self.open_folder(workload.name)
        return workload

    def open_folder(self, name: str) -> None:
        """Make and lock `folder`, unless `out` is False. A new one under `bench-out/` bears `name`."""
        self.folder = self.resources.enter_context(output_folder(self.out, name))

    def options_for(self, backend: str, workload: "PreparedWorkload") -> dict[str, Any]:
        """One backend's settings: the caller's over the workload's."""
        return merge_options(workload.options, self.options).get(backend, {})

    def stamp(self) -> Stamp:
        """The keywords with which a `StampedDocument` begins."""
        return Stamp(
            created=self.created, command=self.command, environment=self.environment, folder=self.folder
        )


@contextmanager
def invoke(
    options: BackendOptions | None,
    out: str | Path | bool,
    progress: bool = False,
    command: Sequence[str] | None = None,
    *,
    files: Sequence[str] = (),
    **settings: Any,
) -> Iterator[Invocation]:
    """Begin a command, refusing bad arguments before any work.

    `files` are patterns for what it will write, its record first. `settings` are fields of `RunSettings`.
    """
    checked = RunSettings.checked(**{"backends": []} | settings)
    merge_options(options or {})
    with writing_temporary_files(), shown_progress(progress) as steps, ExitStack() as resources:
        call = Invocation(checked, options or {}, steps, resources, out, list(command) if command else None)
        call.check_files(files)
        yield call
