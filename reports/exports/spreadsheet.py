"""Results and analyses as CSV."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from npubench.reports.formatting import one_line
from npubench.reports.result import Result

if TYPE_CHECKING:
    from pandas import DataFrame

    from npubench.reports.schemas.analysis import Analysis


def results_csv(results: Sequence[Result]) -> str:
    """Results as CSV, with a row for each output of each run."""
    import pandas

    return _csv(pandas.concat(it.to_frame().assign(created=it.created.isoformat()) for it in results))


def layers_csv(analysis: "Analysis") -> str:
    """An analysis as CSV, with a row for each layer."""
    import pandas

    layers = [layer.model_dump(exclude={"nodes", "histogram"}) for layer in analysis.layers]
    frame = pandas.json_normalize(layers, sep="_").dropna(axis="columns", how="all")
    codes = ", ".join(dict.fromkeys(it.code for it in (*analysis.workload.findings, *analysis.findings)))
    return _csv(frame.assign(backend=analysis.backend, kind=analysis.kind, findings=codes))


def _csv(frame: "DataFrame") -> str:
    return str(frame.map(_as_text).convert_dtypes().to_csv(index=False, lineterminator="\n"))


def _as_text(cell: object) -> object:
    """A spreadsheet would run a cell that starts like a formula."""
    if not isinstance(cell, str):
        return cell
    text = one_line(cell)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
