"""What `bench run` does with --baseline and --policy."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from npubench.errors import InputError
from npubench.reports.loading import result_file
from npubench.reports.own_files import check_replaceable
from npubench.reports.result import Result

if TYPE_CHECKING:
    from npubench.reports.gate.outcome import Outcome


def gate_for_run(
    baseline: str | None, policy: str | None, out: str | bool
) -> Callable[[Result], "Outcome"] | None:
    if baseline is None and policy is None:
        return None
    from npubench.reports.gate.judge import load_gate

    gate = load_gate(baseline, policy)
    if isinstance(out, str):
        folder = Path(out).expanduser()
        check_replaceable(folder, ["report.md", "junit.xml"])
        if baseline and result_file(baseline).resolve() == result_file(folder).resolve():
            raise InputError(f"The run would overwrite its baseline, {baseline}. Give --out another folder.")
    return gate


def report_gate(result: Result, outcome: "Outcome") -> int:
    """Write the reports that CI reads, print the answer and return its exit code."""
    from npubench.reports.gate.terminal import print_outcome
    from npubench.reports.rendering import Saved, writers

    assert result.folder
    known = writers(Saved(result.folder, result), outcome)
    for name in ("html", "markdown", "junit"):
        known[name](result.folder)
    print()
    print_outcome(outcome)
    return outcome.exit_code
