"""`bench report`."""

from pathlib import Path

import click

from npubench.bench.cli.options.common import gate_options
from npubench.errors import InputError

_STDOUT = "-"


@click.command()
@click.argument("path", metavar="RESULT", type=click.Path(path_type=Path))
@click.option(
    "--format",
    "formats",
    type=click.Choice(["html", "markdown", "junit", "csv", "all"]),
    multiple=True,
    default=["html"],
    help="What to write; may be repeated (default html).",
)
@click.option("--out", metavar="DIR", help="Where reports go (default: beside RESULT), or - to print one.")
@gate_options
def command(
    path: Path, formats: tuple[str, ...], out: str | None, baseline: str | None, policy: str | None
) -> None:
    """Render a saved result as HTML, Markdown, JUnit XML or CSV.

    RESULT is a result.json, an analysis.json, a tune.json or the folder that holds one. A folder of several
    results gives a trend page. --baseline and --policy put the gate's answer in the reports, and leave the
    exit code to `bench gate`.

    \b
    Examples:
      bench report out/result.json --format all
      bench report out --baseline baseline.json --format markdown --out - >> "$GITHUB_STEP_SUMMARY"
      bench report bench-out
    """
    from npubench.bench.output_folder import output_folder
    from npubench.reports.figures import visible
    from npubench.reports.gate.judge import load_gate
    from npubench.reports.rendering import open_saved, writers
    from npubench.reports.result import Result
    from npubench.reports.terminal.run import print_result
    from npubench.storage import scratch_folder

    saved, outcome = open_saved(path.expanduser()), None
    if baseline is not None or policy is not None:
        if not isinstance(saved.content, Result):
            raise InputError(f"Only a result of `bench run` can be gated, and {path} is not one.")
        outcome = load_gate(baseline, policy)(saved.content)
    known = writers(saved, outcome)
    wanted = list(known if "all" in formats else dict.fromkeys(formats))
    if lacking := [name for name in wanted if name not in known]:
        raise InputError(f"{path} has no {lacking[0]} report. Choose from {', '.join(known)}.")

    if out == _STDOUT:
        if len(wanted) > 1:
            raise InputError("--out - prints one report. Give one --format, or a folder.")
        with scratch_folder() as scratch:
            click.echo(known[wanted[0]](scratch).read_bytes(), nl=False)
        return
    with output_folder(out or saved.folder, "") as folder:
        assert folder
        if isinstance(saved.content, Result):
            print_result(saved.content.model_copy(update={"folder": None}))
        for name in wanted:
            click.echo(visible(f"Wrote {known[name](folder)}"))
