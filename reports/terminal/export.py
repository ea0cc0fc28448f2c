"""What `bench export` prints."""

import shlex

from rich.console import Console

from npubench.reports.schemas.export import Export
from npubench.reports.terminal.text import plain, print_footer


def print_export(export: Export) -> None:
    """Print the findings, the files and the vendor's next command."""
    console = Console()
    print_footer(console, export.findings, export.files)
    if export.command:
        lines = f"\nNext, with the vendor's tools, in {export.folder}:\n  {shlex.join(export.command)}"
        console.print(plain(lines), soft_wrap=True)
