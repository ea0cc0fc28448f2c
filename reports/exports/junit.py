"""A result as JUnit XML: a suite for each workload, and a test case for each run."""

from collections.abc import Iterator, Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from npubench.findings import BLOCKERS, blockers
from npubench.reports import formatting, summary
from npubench.reports.formatting import visible
from npubench.reports.gate.outcome import Check, Outcome
from npubench.reports.result import Result, Run

_TAGS = {
    "failed": "error",
    "timeout": "error",
    "broken": "failure",
    "unavailable": "skipped",
    "unsupported": "skipped",
}
_COUNTS = {"failures": "failure", "errors": "error", "skipped": "skipped"}


def junit(result: Result, gate: Outcome | None = None) -> str:
    """A result as JUnit XML.

    With a gate, its checks alone decide what fails. An inconclusive check is an error, never a pass.
    """
    root = Element("testsuites", name="npubench")
    problems = gate.problems if gate else []
    for workload in result.workloads:
        suite = SubElement(
            root, "testsuite", name=visible(workload.name), timestamp=f"{result.created:%FT%T}"
        )
        for run in result.runs_of(workload):
            case = SubElement(suite, "testcase", classname=visible(run.workload), name=visible(run.label))
            own = [check for check in problems if (check.workload, check.run) == (run.workload, run.label)]
            if own:
                _add_problems(case, own)
            elif gate is None or run.status != "ok":
                _add_outcome(case, run, excused=gate is not None)
            SubElement(case, "system-out").text = visible("\n".join(_measurements(run)))
    if gate:
        # Checks of the data, of the policy and of missing runs belong to no case above.
        present = {(run.workload, run.label) for run in result.runs}
        suite = SubElement(root, "testsuite", name="gate")
        case = SubElement(suite, "testcase", classname="gate", name="baseline and policy")
        if rest := [check for check in problems if (check.workload, check.run) not in present]:
            _add_problems(case, rest)
        SubElement(case, "system-out").text = visible("\n".join([gate.headline, *gate.notes]))
    for element in (root, *root):
        for name, tag in {"tests": "testcase", **_COUNTS}.items():
            element.set(name, str(len(element.findall(f".//{tag}"))))
    # JUnit's schema has it on a suite only.
    del root.attrib["skipped"]
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'


def _add_problems(case: Element, checks: Sequence[Check]) -> None:
    lines = [visible(f"{check.subject}: {check.message}") for check in checks]
    tag = "failure" if checks[0].answer == "fail" else "error"
    SubElement(case, tag, type=checks[0].answer, message=lines[0]).text = "\n".join(lines)


def _add_outcome(case: Element, run: Run, excused: bool) -> None:
    if tag := _TAGS.get(summary.outcome(run), "failure" if blockers(run.findings) else None):
        errors = " ".join(it.message for it in run.findings if it.severity == "error" or it.code in BLOCKERS)
        message = visible(f"{summary.run_verdict(run)}: {run.message or errors}")
        SubElement(case, "skipped" if excused else tag, message=message).text = visible(run.log or "")


def _measurements(run: Run) -> Iterator[str]:
    yield f"verdict: {summary.run_verdict(run)}"
    if run.host:
        yield f"host: {run.host}"
    if run.latency:
        yield f"latency ({summary.latency_kind(run)}): median {run.latency.median_ms:.4g} ms"
    if run.estimate:
        yield " ".join([f"estimate: {summary.describe_estimate(run.estimate)}.", *run.estimate.caveats])
    for it in run.outputs:
        yield (
            f"{it.name}: SQNR {formatting.decibels(it.sqnr_db)} dB, cosine {formatting.cosine(it.cosine)}, "
            f"MSE {formatting.error(it.mse)}"
        )
    yield from (f"{it.name}: {formatting.score(it.value, it.unit)}" for it in run.task_metrics)
    yield from (f"{finding.severity} {finding.code}: {finding.message}" for finding in run.findings)
