"""Every report of a saved record, by format."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from npubench.files import replacing
from npubench.reports.analysis import Analysis
from npubench.reports.gate.outcome import Outcome
from npubench.reports.html import write_analysis_report, write_report, write_trend_report
from npubench.reports.junit import junit
from npubench.reports.loading import load_history, parse, parse_result, read_json
from npubench.reports.markdown import markdown
from npubench.reports.result import Result
from npubench.reports.tuning import Tuning, write_tuning_report

Writers = dict[str, tuple[str, Callable[[Path], None]]]

_RECORD_FILES = ("result.json", "analysis.json", "tune.json")


@dataclass(frozen=True)
class Saved:
    """What a path holds: one record, or the results under a folder."""

    folder: Path
    content: Result | Analysis | Tuning | list[Result]


def open_saved(path: Path) -> Saved:
    if path.is_dir():
        file = next((path / name for name in _RECORD_FILES if (path / name).is_file()), None)
        return open_saved(file) if file else Saved(path, load_history(path))
    content = read_json(path)
    if "ranked_by" in content:
        return Saved(path.parent, parse(Analysis, content, path))
    if "scored_on" in content:
        return Saved(path.parent, parse(Tuning, content, path))
    return Saved(path.parent, parse_result(content, path))


def writers(saved: Saved, gate: Outcome | None = None) -> Writers:
    """The file name and the writer of each format that the record has."""
    content = saved.content
    # A result's own report keeps its name where several records share a folder.
    shared = (saved.folder / "result.json").exists()
    if isinstance(content, Tuning):
        return {"html": ("tune.html" if shared else "report.html", partial(write_tuning_report, content))}
    if isinstance(content, Analysis):
        return {
            "html": ("analysis.html" if shared else "report.html", partial(write_analysis_report, content)),
            "csv": ("layers.csv", partial(_write_csv, content)),
        }
    if isinstance(content, list):
        return {
            "html": ("trend.html", partial(write_trend_report, content)),
            "csv": ("trend.csv", partial(_write_csv, content)),
        }
    return {
        "html": ("report.html", partial(_write_with_neighbours, content, saved.folder, gate)),
        "markdown": ("report.md", lambda path: _write(markdown(content, gate), path)),
        "junit": ("junit.xml", lambda path: _write(junit(content, gate), path)),
        "csv": ("result.csv", partial(_write_csv, [content])),
    }


def _write_with_neighbours(result: Result, folder: Path, gate: Outcome | None, path: Path) -> None:
    analysis, tuning = folder / "analysis.json", folder / "tune.json"
    write_report(
        result,
        path,
        gate,
        parse(Analysis, read_json(analysis), analysis) if analysis.is_file() else None,
        parse(Tuning, read_json(tuning), tuning) if tuning.is_file() else None,
    )


def _write_csv(content: Analysis | list[Result], path: Path) -> None:
    from npubench.reports.spreadsheet import layers_csv, results_csv

    _write(results_csv(content) if isinstance(content, list) else layers_csv(content), path)


def _write(text: str, path: Path) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")
