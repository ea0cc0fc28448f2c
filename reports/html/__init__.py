"""Reports as single HTML files that open offline."""

from pathlib import Path
from typing import TYPE_CHECKING

from npubench.reports.html.pages import write_page
from npubench.reports.result import Result

if TYPE_CHECKING:
    from npubench.reports.analysis import Analysis


def write_report(result: Result, path: Path) -> None:
    write_page("result", path, result=result)


def write_analysis_report(analysis: "Analysis", path: Path) -> None:
    write_page("analysis", path, analysis=analysis)
